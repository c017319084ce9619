"""The parser. argparse, because a cache hit has 0.3 s for everything and importing typer takes a third of that."""

import argparse
import re
from typing import Any, NoReturn

from ..errors import MaterializeError
from ..options.recipe import DEFAULT_TOLERANCE, DTYPES, ENGINES, ROUNDINGS, option_name
from ..version import __version__

COMMANDS = {
    "verify": "re-hash a merged folder, and compare its logits with the live PEFT model",
    "run": "merge into the cache, and run a command on the result",
    "sweep": "run a command on each checkpoint of a training run",
    "cache": "list, remove and prune cached merges",
    "report": "write an HTML page for a merge or a sweep",
    "blend": "interpolate two models",
    "gguf": "export a model folder for llama.cpp",
    "ui": "serve the web page",
}
_SWITCH: dict[str, Any] = {"action": "store_true"}
_MANY: dict[str, Any] = {"action": "append"}


def _one_of(choices: tuple[str, ...]) -> dict[str, Any]:
    return {"metavar": "|".join(choices)}


# flag -> (help, argparse's options). Values stay text, for the parsers that recipes and the API share.
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "base": ("a model folder or Hub id (name@revision); default: the one that the adapter names", {}),
    "adapter": ("a PEFT folder, a bare weights file or a Hub id; repeat it to apply several in order", _MANY),
    "output": ("the folder to create; default: an entry in the cache", {"metavar": "DIR"}),
    "push-to": ("upload to this Hub repo, a shard at a time", {"metavar": "REPO"}),
    "public": ("make a new repo public", _SWITCH),
    "overwrite": ("replace another merge of ours, and never anything else", _SWITCH),
    "dry-run": ("print the plan, and write nothing", _SWITCH),
    "config": ("a YAML recipe with any of these flags; the command line wins", {"metavar": "FILE"}),
    "scale": ("give base + S·(merged − base); once, or once per adapter", _MANY | {"metavar": "S"}),
    "dtype": ("auto keeps each tensor's own", _one_of(DTYPES)),
    "rounding": ("stochastic keeps changes that are smaller than the dtype's step", _one_of(ROUNDINGS)),
    "min-delta-kept": ("exit 1 if rounding keeps less of the change", {"metavar": "X"}),
    "max-shard-size": ("such as 5GB; default: 1/32 of the model, from 128MB to 5GB", {"metavar": "SIZE"}),
    "lora-alpha": ("required for a bare file", {"metavar": "A"}),
    "lora-r": ("checked against the shapes", {"metavar": "R"}),
    "target-modules": ("merge only these modules, such as q_proj,v_proj", _MANY | {"metavar": "NAMES"}),
    "allow-partial": ("accept an adapter that lacks targeted layers", _SWITCH),
    "ignore-keys": ("skip the adapter tensors that match", _MANY | {"metavar": "REGEX"}),
    "engine": ("auto streams whatever can be streamed", _one_of(ENGINES)),
    "device": ("where the stream engine computes", {"metavar": "cpu|cuda|mps|npu"}),
    "device-map": ("accelerate's; implies --engine transformers", {"metavar": "MAP"}),
    "max-memory": ("accelerate's, such as cpu=4GB,0=20GB", {"metavar": "LIMITS"}),
    "trust-remote-code": ("run the base's own model code", _SWITCH),
    "rehash": ("read every file again, and trust no remembered digest", _SWITCH),
    "workers": ("threads; default: two for each core, up to 16", {"metavar": "N"}),
    "verify": ("compare logits with the live PEFT model before publishing", _SWITCH),
    "tolerance": (
        f"the largest KL to the live model, as a share of the base's ({DEFAULT_TOLERANCE})",
        {"metavar": "X"},
    ),
    "prompts": ("prompts for the logit check, one on each line", {"metavar": "FILE"}),
}
_DESTINATION = ("output", "push-to", "public", "overwrite", "dry-run")
_SWEEP: dict[str, tuple[str, dict[str, Any]]] = {
    "checkpoints": ("the training run's folder", {"metavar": "DIR"}),
    "results": ("gets a folder for each checkpoint, and the table", {"metavar": "DIR"}),
    "steps": ("only these steps, such as 100,200,500-900 or 0-9000:1000", {}),
    "every": ("only the Nth, 2Nth, ... checkpoint", {"metavar": "N"}),
    "last": ("only the last N checkpoints", {"metavar": "N", "nargs": "?", "const": "1"}),
    "include-base": ("evaluate the base too, with the checkpoints' tokenizer and template", _SWITCH),
    "watch": ("follow a run that is still training", _SWITCH),
    "idle-timeout": ("stop watching after this long with no new checkpoint, such as 2h", {"metavar": "TIME"}),
    "jobs": ("evaluations at once; locally, each gets one GPU of CUDA_VISIBLE_DEVICES", {"metavar": "N"}),
    "executor": ("where to run", {"choices": ("local", "ray")}),
    "ray-address": ("default: the cluster that this machine is part of", {"metavar": "ADDRESS"}),
    "num-gpus": ("for each evaluation on Ray; default: 1 if the cluster has any", {"metavar": "N"}),
}
SWEEP_OPTIONS = tuple(map(option_name, _SWEEP))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MaterializeError(message, f"see {self.prog} --help")

    def add(self, *names: str, table: dict[str, tuple[str, dict[str, Any]]] = _FLAGS) -> None:
        for name in names:
            aliases = ["--base-model"] if name == "base" else []
            self.add_argument(f"--{name}", *aliases, help=table[name][0], **table[name][1])


def _new_parser(command: str | None) -> _Parser:
    others = "\n".join(f"  {name:8}{purpose}" for name, purpose in COMMANDS.items())
    parser = _Parser(
        prog=f"materialize {command}" if command else "materialize",
        description=COMMANDS[command]
        if command
        else "Merge a PEFT adapter into its base, and print the output's path.",
        epilog=None if command else f"other commands (materialize COMMAND --help):\n{others}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # an abbreviation in a script would break when a flag is added
    )
    parser.add_argument("--json", help="print one JSON object", **_SWITCH)
    parser.add_argument("--quiet", "-q", help="no progress or summary; warnings and errors remain", **_SWITCH)
    parser.add_argument("--version", action="version", version=f"materialize {__version__}")
    return parser


def _parser_for(command: str | None) -> _Parser:
    parser = _new_parser(command)
    into_cache = [name for name in _FLAGS if name not in _DESTINATION]
    if command is None:
        parser.usage = "materialize --base BASE --adapter ADAPTER [--output DIR] [flags]"
        parser.add(*_FLAGS)
    elif command == "run":
        parser.usage = "materialize run [flags] -- COMMAND... {model}"
        parser.add(*into_cache)
        parser.add_argument("--rm", help="free the cache entry once the command succeeds", **_SWITCH)
    elif command == "sweep":
        parser.usage = (
            "materialize sweep --base B --checkpoints DIR --results DIR -- COMMAND... {model} {name} {results}"
        )
        parser.add(*_SWEEP, table=_SWEEP)
        parser.add(*(name for name in into_cache if name != "adapter"), "dry-run")
    elif command == "verify":
        parser.add_argument("folder", metavar="DIR")
        parser.add_argument("--logits", help="also run it beside the live PEFT model and the base", **_SWITCH)
        parser.add_argument("--base", "--base-model", help="the base, if it has moved")
        parser.add_argument("--adapter", help="each adapter, if they have moved", **_MANY)
        parser.add("prompts", "tolerance", "trust-remote-code", "workers")
    elif command == "cache":
        parser.add_argument("action", choices=("list", "dir", "remove", "prune"))
        parser.add_argument("keys", metavar="KEY", nargs="*", default=[], help="for remove: a key, or its start")
        parser.add_argument("--max-size", metavar="SIZE", help="for prune, such as 200GB")
        parser.add_argument("--older-than", metavar="TIME", help="for prune: since the last use, such as 7d")
    elif command == "report":
        parser.add_argument("folder", metavar="DIR", help="a merge, or a sweep's results")
        parser.add_argument("--output", metavar="FILE.html", required=True)
    elif command == "blend":
        for name, meaning in (("a", "a safetensors file or a model folder"), ("b", "another"), ("out", "the result")):
            parser.add_argument(name, metavar=name.upper(), help=meaning)
        parser.add_argument("--alpha", default="0.5", help="0 is A and 1 is B (default 0.5)")
        parser.add_argument("--method", choices=("lerp", "slerp"), default="lerp")
        parser.add("overwrite", "max-shard-size", "workers", "rehash")
    elif command == "gguf":
        parser.add_argument("folder", metavar="DIR")
        parser.add_argument("--output", metavar="FILE.gguf", required=True)
        parser.add_argument("--outtype", choices=("f32", "f16", "bf16", "q8_0"), help="default: the model's own dtype")
        parser.add("overwrite")
    else:
        parser.add_argument("--host", default="127.0.0.1", help="any address but loopback implies --hub-only")
        parser.add_argument("--port", default="7860")
        parser.add_argument("--hub-only", help="take no local path, and use only each visitor's token", **_SWITCH)
    return parser


def parse(arguments: list[str]) -> tuple[str | None, dict[str, Any]]:
    """The command, and the flags that were given. The user's own command, after --, is under "command"."""
    lead = next((index for index, word in enumerate(arguments) if word not in ("--json", "--quiet", "-q")), 0)
    command = arguments[lead] if arguments[lead:] and arguments[lead] in COMMANDS else None
    words = arguments[:lead] + arguments[lead + bool(command) :]
    extra = {}
    if command in ("run", "sweep"):
        cut = words.index("--") if "--" in words else len(words)
        words, extra = words[:cut], {"command": words[cut + 1 :]}
    spelled: list[str] = []
    for word in words:
        if spelled[-1:] in (["--scale"], ["--alpha"]) and re.match(r"-[\d.]", word):  # argparse takes -1e-3 for a flag
            spelled[-1] += f"={word}"
        else:
            flag, equals, value = word.partition("=")
            spelled.append(flag.replace("_", "-") + equals + value if word.startswith("--") else word)
    parser = _parser_for(command)
    return command, vars(
        parser.parse_intermixed_args(spelled) if command == "cache" else parser.parse_args(spelled)
    ) | extra
