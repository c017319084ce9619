"""Telling a command which items to score: by the file in {items}, or by lm-eval's and Inspect's own flags."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.evaluate.results.scores import Id, Items, sorted_ids

_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\\S|[^\s;|&<>()"'\\])+"""  # of a shell's command line
_LM_EVAL = re.compile(r"lm[-_]eval")


@dataclass(frozen=True)
class Selection:
    """What one run of a command is to score."""

    items: Items | None = None  # None: all
    unscored: Items | None = None  # by task, also for those that have no `items`: what is still to be scored
    everything: Items | None = None
    needs_samples: bool = False

    @property
    def ids(self) -> list[Id] | None:
        return None if self.items is None else sorted_ids(one for ids in self.items.values() for one in ids)


def _take_flag(words: list[str], names: Sequence[str]) -> list[str]:
    """Remove every use of a flag from `words`, and give its values."""
    values, place = [], 0
    while place < len(words):
        flag, equals, value = words[place].partition("=")
        if flag not in names:
            place += 1
            continue
        del words[place]
        values += [value] if equals else []
        while not equals and place < len(words) and not words[place].startswith(("-", "{items}")):
            values.append(words.pop(place))
            equals = "" if "--tasks" in names else "taken"  # only that flag takes several words
    return values


def _for_lm_eval(words: list[str], selection: Selection, scratch: Path) -> tuple[list[str], Items | None]:
    """lm-eval takes no ids for all ids. So a task with none is dropped, or else gets one, as in a group."""
    flags = ["--log_samples"] if selection.needs_samples and not {"--log_samples", "-s"} & set(words) else []
    if selection.items is None:
        return flags, None
    _take_flag(words, ("--limit", "-L", "--samples", "-E"))
    idle = (selection.everything or {}).keys() - selection.items.keys()
    named = [task for value in _take_flag(words, ("--tasks", "-t")) for task in value.strip("\"'").split(",")]
    if named:
        words += ["--tasks", ",".join(task for task in named if task not in idle)]
    spare = (selection.everything or {}) | (selection.unscored or {})
    items = selection.items | {task: spare[task][:1] for task in idle - set(named)}
    (path := scratch / "samples.json").write_text(json.dumps(items))
    return [*flags, "--samples", str(path)], items


def _for_inspect(words: list[str], selection: Selection, _: Path) -> tuple[list[str], Items | None]:
    if selection.items is None:
        return [], None
    _take_flag(words, ("--limit", "--sample-id"))
    selectors = [f"{task}:{one}" for task, ids in selection.items.items() for one in ids]
    if odd := next((selector for selector in selectors if "," in selector), None):
        raise MaterializeError(f"Inspect's --sample-id cannot take {odd}, which has a comma", "sweep without --race")
    return ["--sample-id", ",".join(selectors)], selection.items


Adapter = Callable[[list[str], Selection, Path], tuple[list[str], Items | None]]


def _adapter_for(words: Sequence[str]) -> Adapter | None:
    """The harness may follow a launcher, as in `uv run` or `python -m`."""
    for place, word in enumerate(words):
        is_value = place > 0 and words[place - 1].startswith("--") and words[place - 1] != "--"
        if _LM_EVAL.fullmatch(word.rpartition("/")[2]) and not is_value and not Path(word).is_dir():
            return _for_lm_eval
        if word.rpartition("/")[2] == "inspect" and words[place + 1 : place + 2] in (["eval"], ["eval-set"]):
            return _for_inspect
    return None


def with_selection(command: Sequence[str], selection: Selection, scratch: Path) -> tuple[list[str], Items | None]:
    """The command with its harness's own flags, also inside `sh -c`, and the items that it is then asked for."""
    words, asked = list(command), selection.items

    def adapted(own: list[str], quote: Callable[[str], str]) -> list[str] | None:
        nonlocal asked
        if not (adapter := _adapter_for(own)) or not (selection.needs_samples or "{items}" in own):
            return None
        flags, asked = adapter(own, selection, scratch)
        return [*(word for word in own if word != "{items}"), *map(quote, flags)]

    def in_script(match: re.Match[str]) -> str:
        own = adapted(re.findall(_WORD, match[0]), shlex.quote)
        return " ".join(own) if own else match[0]

    if Path(words[0]).name in ("sh", "bash", "zsh", "dash") and len(words) > 2 and re.fullmatch(r"-\w*c", words[1]):
        # One simple command: words up to an operator, or up to the 2 of 2>.
        words[2] = re.sub(rf"{_WORD}(?:(?:[ \t]|\\\n)+(?!\d[<>]){_WORD})*", in_script, words[2])
        return words, asked
    return adapted(words, str) or words, asked
