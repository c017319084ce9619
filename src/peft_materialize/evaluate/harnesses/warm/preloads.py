"""The part of each harness's start that is the same for every attempt. parent.py loads this into the harness's Python.

Each function returns why its harness cannot be kept warm, or None. None of them reads a file of the user's: those are
read anew by each fork, so an edit during a sweep has the same effect as with a cold start.
"""

import functools
import importlib
import importlib.metadata
import itertools
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# The releases whose insides these functions know: the first, and the first that is too new.
_LM_EVAL_RELEASES = (0, 4, 11), (0, 5)
_INSPECT_RELEASES = (0, 3, 100), (0, 4)
# Importing these model classes starts neither CUDA nor a thread. vLLM's is imported by each fork.
_SAFE_LM_EVAL_MODELS = ("hf", "huggingface", "local-completions", "local-chat-completions")
_TOKENIZER_MODULES = ("transformers.models.auto.tokenization_auto", "transformers.models.auto.configuration_auto")
_DATASET_MODULES = ("datasets.load", "datasets.packaged_modules.json.json", "jinja2.ext")
_INSPECT_MODULES = ("openai", "openai.resources", "inspect_ai.model._providers.openai_compatible")


def _unknown_release(package: str, known: tuple[tuple[int, ...], tuple[int, ...]]) -> str | None:
    version = importlib.metadata.version(package)
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    return None if known[0] <= release < known[1] else f"{package} {version} is no release that can be kept warm"


def _import_if_there(names: Sequence[str]) -> None:
    for name in names:
        with suppress(ImportError):
            importlib.import_module(name)


def _announce_calls(module: Any, name: str, observer: Any) -> None:
    """Have the observer told when this function is first called, which is where the items begin."""
    function = getattr(module, name, None)
    if function is None:
        return

    @functools.wraps(function)
    def announced(*arguments: Any, **keywords: Any) -> Any:
        observer.note_first_item()
        return function(*arguments, **keywords)

    setattr(module, name, announced)


def _in_a_fork(compute: Callable[[], str]) -> Callable[[], str]:
    """Start computing a text in another process, which may start CUDA. The returned function waits for it."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        with suppress(Exception), open(writing, "w", encoding="utf-8") as pipe:  # noqa: PTH123
            pipe.write(compute())
        os._exit(0)
    os.close(writing)

    def result() -> str:
        with open(reading, encoding="utf-8") as pipe:  # noqa: PTH123
            text = pipe.read()
        os.waitpid(pid, 0)
        return text

    return result


def _keep_builtin_index(observer: Any) -> None:
    """Index lm-eval's own 14,000 task files once. A fork indexes only --include_path, which may have been edited."""
    tasks: Any = importlib.import_module("lm_eval.tasks")
    index_class: Any = importlib.import_module("lm_eval.tasks._index").TaskIndex
    build = index_class.build
    builtin = Path(tasks.__file__).parent
    index = build([builtin])
    # In a clone of lm-eval, its own tasks are the user's files.
    is_editable = "site-packages" not in builtin.parts

    def versions() -> list[tuple[Path, int]]:
        return [(path, path.stat().st_mtime_ns) for path in builtin.glob("**/*.yaml")] if is_editable else []

    indexed = versions()

    def build_with_builtin(paths: Any, **options: Any) -> dict[str, Any]:
        paths = list(paths)
        with observer.paused():
            if paths[:1] != [builtin] or options or versions() != indexed:
                return dict(build(paths, **options))
            return dict(index | build(paths[1:]))

    index_class.build = staticmethod(build_with_builtin)


def _flag_value(arguments: Sequence[str], flags: Sequence[str]) -> str | None:
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return next((value for flag, value in itertools.pairwise(words) if flag in flags), None)


def preload_lm_eval(arguments: Sequence[str], observer: Any) -> str | None:
    if cause := _unknown_release("lm_eval", _LM_EVAL_RELEASES):
        return cause
    importlib.import_module("lm_eval._cli")
    evaluator = importlib.import_module("lm_eval.evaluator")
    _import_if_there(["lm_eval.config.evaluate_config", "lm_eval.loggers", "lm_eval.models", *_DATASET_MODULES])
    model = _flag_value(arguments, ("--model", "-M")) or "hf"
    if model in _SAFE_LM_EVAL_MODELS:
        importlib.import_module("lm_eval.api.registry").get_model(model)
    _import_if_there([*_TOKENIZER_MODULES, "torch.utils.collect_env"])

    # Each results file describes the machine, for which torch runs pip and other programs.
    collect_env: Any = None
    with suppress(ImportError):
        collect_env = importlib.import_module("torch.utils.collect_env")
    description = _in_a_fork(collect_env.get_pretty_env_info) if collect_env else None
    _keep_builtin_index(observer)
    if description and (text := description()):
        collect_env.get_pretty_env_info = lambda: text
    _announce_calls(evaluator, "evaluate", observer)
    return None


def preload_inspect(arguments: Sequence[str], observer: Any) -> str | None:
    if cause := _unknown_release("inspect_ai", _INSPECT_RELEASES):
        return cause
    importlib.import_module("inspect_ai._cli.main")
    _import_if_there(_INSPECT_MODULES)
    _announce_calls(importlib.import_module("inspect_ai._eval.eval"), "eval_run", observer)
    return None


PRELOADS = {"lm-eval": preload_lm_eval, "Inspect": preload_inspect}
