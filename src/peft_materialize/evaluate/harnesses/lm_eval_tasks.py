"""Which files of a folder of lm-eval tasks belong to tasks that the command did not choose.

This reads the YAML files alone, so that `compare` can tell it with no harness. It is believed only for an attempt in
which the warm harness itself reported the files that it used.
"""

import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence

import yaml
from msgspec import Struct

from .command_lines import LM_EVAL, harness_in


class TaskNames(Struct, array_like=True):
    own: list[str]  # the task's or the group's name, and its tags
    members: list[str]  # every text below a group's `task`


def _texts(node: yaml.Node, seen: set[int]) -> Iterator[str]:
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for _, value in node.value:
            yield from _texts(value, seen)
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            yield from _texts(value, seen)
    else:
        yield str(node.value)


def task_names(document: yaml.Node) -> TaskNames | None:
    """None for a file that defines no task, group or tag."""
    if not isinstance(document, yaml.MappingNode):
        return None
    fields = {str(name.value): list(_texts(value, set())) for name, value in document.value}
    if "group" in fields:
        return TaskNames([*fields["group"], *fields.get("tag", ())], fields.get("task", []))
    own = [*fields.get("task", ()), *fields.get("tag", ())]
    return TaskNames(own, []) if own else None


def _chosen_tasks(command: Sequence[str]) -> list[str]:
    chosen: list[str] = []
    is_taking = False
    for word in command:
        flag, _, value = word.partition("=")
        if flag in ("--tasks", "-t"):
            is_taking = not value
            chosen += filter(None, value.split(","))
        elif word.startswith("-") or word == "{items}":
            is_taking = False
        elif is_taking:
            chosen += word.split(",")
    return chosen


def files_of_other_tasks(
    command: Sequence[str],
    defined: Mapping[str, TaskNames],
    named_by: Mapping[str, list[str]],
    roots: Collection[str],
    files: Collection[str],
) -> set[str]:
    """Return the YAML files of the tasks that were not chosen, and the files that only those name.

    `defined` and `named_by` give each YAML file's names and the paths that it names. `roots` are the paths that the
    command names itself, and `files` are all inputs.
    """
    wanted = set(_chosen_tasks(command)) if defined and harness_in(command) == LM_EVAL else set()
    known = {name for names in defined.values() for name in names.own}
    # A name that is not defined here may be a built-in group, whose members a file here could replace.
    if not wanted or not all(fnmatch.filter(known, pattern) for pattern in wanted):
        return set()

    def is_wanted(name: str) -> bool:
        return name in wanted or any(fnmatch.fnmatchcase(name, pattern) for pattern in wanted if "*" in pattern)

    def inherits_wanted_tag(path: str) -> bool:
        included = (defined[other] for other in named_by.get(path, ()) if other in defined)
        return any(is_wanted(name) for names in included for name in names.own)

    def reached_from(paths: Collection[str]) -> set[str]:
        reached, waiting = set(), list(paths)
        while waiting:
            path = waiting.pop()
            if path not in reached:
                reached.add(path)
                waiting += named_by.get(path, ())
                if path not in files:  # a folder
                    waiting += [file for file in files if file.startswith(f"{path}/")]
        return reached

    chosen: set[str] = set()
    while True:
        matching = {
            path for path, names in defined.items() if any(map(is_wanted, names.own)) or inherits_wanted_tag(path)
        }
        if matching == chosen:
            break
        chosen = matching
        wanted.update(member for path in chosen for member in defined[path].members)
    used = reached_from([*chosen, *(root for root in roots if root in files)])
    return {path for path in reached_from(defined.keys() - chosen) - used if path in files}
