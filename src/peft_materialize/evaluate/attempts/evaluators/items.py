"""Telling a command which items to score: by the file in {items}, or by lm-eval's and Inspect's own flags."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.evaluate.harnesses.command_lines import LM_EVAL, harness_in
from peft_materialize.evaluate.results.scores import Id, Items, sorted_ids

from .shell import script_places

_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\\S|[^\s;|&<>()"'\\])+"""  # of a shell's command line
_LONGEST_ARGUMENT = 100_000  # Linux allows 128 KiB, which a script for `sh -c` must also fit into
_WITHOUT_RUN_CONFIG = ("eval-set", "--run-config", "--task-config", "--solver-config", "--generate-config")


@dataclass(frozen=True)
class Selection:
    """What one run of a command is to score."""

    items: Items | None = None  # None: all
    unscored: Items | None = None  # by task, also for those that have no `items`: what is still to be scored
    everything: Items | None = None
    needs_samples: bool = False

    @property
    def ids(self) -> list[Id] | None:
        """The ids of all tasks as one list, as {items} holds them."""
        return None if self.items is None else sorted_ids(item for ids in self.items.values() for item in ids)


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
    path = scratch / "samples.json"
    path.write_text(json.dumps(items))
    return [*flags, "--samples", str(path)], items


def _for_inspect(
    words: list[str], selection: Selection, scratch: Path, any_length: bool
) -> tuple[list[str], Items | None]:
    """Ids that do not fit into one argument go into a file, which Inspect takes only as a whole run's config."""
    if selection.items is None:
        return [], None
    _take_flag(words, ("--limit", "--sample-id"))
    selectors = [f"{task}:{item}" for task, ids in selection.items.items() for item in ids]
    has_comma = any("," in selector for selector in selectors)
    listed = ",".join(selectors)
    if not has_comma and (any_length or len(listed.encode()) < _LONGEST_ARGUMENT):
        return ["--sample-id", listed], selection.items
    if conflict := next((word for word in words if word.partition("=")[0] in _WITHOUT_RUN_CONFIG), None):
        cause = "have commas" if has_comma else "are too many for one argument"
        raise MaterializeError(
            f"the ids of this round {cause}, and Inspect takes no file of them together with {conflict}",
            f"drop {conflict}, or sweep without --race",
        )
    path = scratch / "run-config.json"
    path.write_text(json.dumps({"eval_config": {"sample_id": selectors}}))
    return ["--run-config", str(path)], selection.items


def with_selection(
    command: Sequence[str], selection: Selection, scratch: Path, any_length: bool = False
) -> tuple[list[str], Items | None]:
    """Return the command with its harness's own flags, also inside `sh -c`, and the items that it is then asked for.

    `any_length` says that the arguments do not pass through the operating system, which limits their size.
    """
    words = list(command)
    asked = selection.items

    def adapted(own: list[str], quote: Callable[[str], str]) -> list[str] | None:
        nonlocal asked
        harness = harness_in(own)
        if not harness or not (selection.needs_samples or "{items}" in own):
            return None
        if harness == LM_EVAL:
            flags, asked = _for_lm_eval(own, selection, scratch)
        else:
            flags, asked = _for_inspect(own, selection, scratch, any_length)
        return [*(word for word in own if word != "{items}"), *map(quote, flags)]

    def in_script(match: re.Match[str]) -> str:
        own = adapted(re.findall(_WORD, match[0]), shlex.quote)
        return " ".join(own) if own else match[0]

    scripts = script_places(words)
    for place in scripts:
        # One simple command: words up to an operator, or up to the 2 of 2>.
        words[place] = re.sub(rf"{_WORD}(?:(?:[ \t]|\\\n)+(?!\d[<>]){_WORD})*", in_script, words[place])
    if not scripts:
        words = adapted(words, str) or words
    return words, asked
