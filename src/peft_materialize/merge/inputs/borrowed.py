"""A tokenizer, template or processor that a checkpoint lacks, and that its trainer put somewhere near it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.files.digests import InputFile, sha256_of
from peft_materialize.common.files.text import INDEX_LIMIT
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import Location, MadeFile, Subfolder
from peft_materialize.common.locations.side_files import TEMPLATE, is_tokenizer_file, side_object

from .inventory import ADAPTER_PLACES, MODEL_PLACES, SHARD_PLACES, Inventory
from .roles import ADAPTER_CONFIG, step_of
from .tokenizer import SETTINGS, has_template, has_vocabulary
from .trainers.peft import ARGUMENTS

Side = Mapping[str, InputFile]
SIDE_FOLDERS = ("tokenizer", "processor")
_JINJA = "chat_template.jinja"
_PROCESSOR = re.compile(r"(processor|(video_)?preprocessor)_config\.json|chat_template\.json")
_RUN_MARKS = {ARGUMENTS, "trainer_state.json", ADAPTER_CONFIG, "args.json"}


@dataclass(frozen=True)
class Nearby:
    folder: Subfolder
    is_sure: bool  # that it is this run's
    is_taken: bool = True


@dataclass
class Borrowed:
    files: dict[str, InputFile] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def _name(location: Location) -> str:
    return location.label.rpartition("/")[2]


def _up(location: Location | None, levels: int) -> Location | None:
    for _ in range(levels):
        location = location and location.parent()
    return location


def checkpoint_around(inventory: Inventory) -> tuple[Location, list[Subfolder]]:
    """The checkpoint's own folder and its side folders, where the user named a folder inside it."""
    places = SHARD_PLACES if inventory.shards else ADAPTER_PLACES if inventory.adapter_file else MODEL_PLACES
    for place in sorted(places, key=len, reverse=True):
        levels = place.count("/") + 1 - len(list(filter(None, inventory.folder.name.split("/"))))
        if place and levels > 0 and inventory.folder.label.endswith(f"/{place}"):
            root = _up(inventory.location, levels)
            if root and ("/" in place or "lora" in place or step_of(_name(root)) is not None):
                return root, [Subfolder(root, side) for side in places[place]]
    above = inventory.location.parent() if step_of(_name(inventory.location)) is None else None
    if (
        above
        and step_of(_name(above)) is not None
        and not _RUN_MARKS - {ADAPTER_CONFIG} & {*inventory.location.names()}
    ):
        return above, [Subfolder(above)]
    return inventory.location, []


def run_around(root: Location) -> Subfolder | None:
    return Subfolder(run) if step_of(_name(root)) is not None and (run := root.parent()) else None


def _with_side_folders(folder: Subfolder, is_sure: bool) -> Iterator[Nearby]:
    yield from (Nearby(folder / name, is_sure) for name in SIDE_FOLDERS if name in folder.folders)


def _nearby(inventory: Inventory) -> Iterator[Nearby]:
    """The nearest first."""
    root, sides = checkpoint_around(inventory)
    yield from (Nearby(side, True) for side in reversed(sides))
    for folder in (inventory.folder, Subfolder(inventory.location), Subfolder(root)):
        yield from _with_side_folders(folder, True)
    if inventory.folder.name and inventory.adapter_file:
        yield Nearby(Subfolder(inventory.location), True)
    if run := run_around(root):
        is_sure = bool(_RUN_MARKS & {*run.files} or _RUN_MARKS - {ADAPTER_CONFIG} & {*root.names()})
        yield Nearby(run, is_sure)
        yield from _with_side_folders(run, is_sure)
    elif above := root.parent():  # a folder of the user's, which may hold anything
        yield from _with_side_folders(Subfolder(above), False)
        if "config.json" not in above.names():
            yield Nearby(Subfolder(above), False, is_taken=False)


def _lacking(own: Side, names: list[str]) -> list[str]:
    """Of a folder's files, those of a kind that `own` has none of."""
    wanted = [] if any(map(_PROCESSOR.fullmatch, own)) else list(filter(_PROCESSOR.fullmatch, names))
    if not has_vocabulary(own) and SETTINGS not in own:
        wanted += [name for name in names if is_tokenizer_file(name) and not TEMPLATE.fullmatch(name)]
    if any(map(TEMPLATE.fullmatch, names)) and not has_template(own):
        wanted += filter(TEMPLATE.fullmatch, names)
    return wanted


def _are_same(first: InputFile, second: InputFile | None) -> bool:
    if second is None or first.size != second.size:
        return False
    for file in (first, second):
        file.recall_digest()
    return sha256_of(first) == sha256_of(second)


def _inner_template(settings: InputFile, base: Side) -> dict[str, InputFile]:
    """transformers once kept the template in the tokenizer's settings."""
    template = settings.read_object(INDEX_LIMIT).get("chat_template")
    if not isinstance(template, str) or template == side_object(base, SETTINGS).get("chat_template"):
        return {}
    return {_JINJA: MadeFile(settings.label, template.encode())}


def _borrow_from(near: Nearby, label: str, own: Side, base: Side, borrowed: Borrowed) -> None:
    folder = near.folder
    names = folder.files + [
        f"additional_chat_templates/{name}" for name in (folder / "additional_chat_templates").files
    ]
    wanted = _lacking({**own, **borrowed.files}, names)
    has_two_templates = near.is_sure and _JINJA in own and _JINJA in names
    if (
        has_two_templates
        and _are_same(own[_JINJA], base.get(_JINJA))
        and not _are_same(folder.open(_JINJA), own[_JINJA])
    ):
        message = f"{label} has the base's chat template, which is used. {folder.label} has another"
        borrowed.findings.append(
            finding("tokenizer-above", message, "copy that one in, if the run was trained with it")
        )
    files = {name: folder.open(name) for name in wanted}
    if SETTINGS in names and not files.keys() & {SETTINGS, _JINJA} and not has_template({**own, **borrowed.files}):
        files |= _inner_template(folder.open(SETTINGS), base)
    if all(_are_same(file, base.get(name)) for name, file in files.items()):
        return
    if near.is_taken:
        borrowed.files |= files
        if not near.is_sure:
            message = f"{label} has no {min(files)}, so that of {folder.label} is used, which may be another run's"
            borrowed.findings.append(finding("tokenizer-above", message))
    elif SETTINGS in files and not own:
        message = f"{label} has no tokenizer, so the base's is used. {folder.label} has one"
        borrowed.findings.append(finding("tokenizer-above", message))


def borrow(inventory: Inventory, own: Side, base: Side) -> Borrowed:
    """Files that equal the base's are left, so that a merge which has them already keeps its key."""
    borrowed, label = Borrowed(), inventory.location.label
    seen = {folder.label for folder in inventory.side_folders}
    for near in _nearby(inventory):
        if near.folder.label not in seen:
            seen.add(near.folder.label)
            try:
                _borrow_from(near, label, own, base, borrowed)
            except (Cancelled, EnvironmentFailure):
                raise
            except (OSError, MaterializeError):  # it is not ours to read
                if near.is_taken:
                    message = f"{near.folder.label} may hold the tokenizer or processor of {label}, and cannot be read"
                    borrowed.findings.append(finding("tokenizer-above", message))
    return borrowed
