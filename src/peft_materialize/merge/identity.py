"""Whether a stored merge is the model that is wanted, and what differs if it is not.

A model's identity is its spec's contents without `how`. The engine and the device are in the key, because they can
change the last bit of rare weights, but a merge that another engine made is still the same model.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.locations.side_files import is_card_or_licence
from peft_materialize.common.options.declaration import flag_of
from peft_materialize.common.version import MERGE_REVISION

from . import migrations
from .manifest import Manifest
from .planning.adapter_merge import AdapterMerge
from .planning.audits.rounding import lost_what_auto_now_keeps, share_if_lost
from .planning.finished_model import FinishedModel
from .planning.operation import Operation

Identity = dict[str, Any]
_SHOWN = 4
_OWNERS = {"base": "the base", "model": "the model", "tokenizer": "--tokenizer"}
_ROUNDING_FLAGS = {"nearest": "auto", "always nearest": "nearest"}  # from the key's names


@dataclass(frozen=True)
class Match:
    """How a stored merge relates to the wanted one."""

    # same: it is that model. outdated: the same command made it, and we now make something else. other: it is not.
    kind: Literal["same", "outdated", "other"]
    reason: str = ""  # what differs, in the user's terms
    needless: tuple[str, ...] = ()  # files that an older release copied into it, and that do not travel any more


def compare(stored: Manifest, merge: Operation) -> Match:
    """Compare a manifest of any release with a merge whose inputs have been hashed."""
    if not stored.files:
        return Match("other", "an older script's output, with no hashes")
    if isinstance(merge, FinishedModel):
        return _compare_finished(stored, merge)
    return _compare(stored, merge, as_base=False)


def why_outdated(stored: Manifest, merge: Operation, as_base: bool = False) -> str | None:
    """Return None if the manifest is of the model that `merge` gives, and otherwise the reason that users read.

    With `as_base`, both are merges at scale 0, and the last checkpoint's weights do not count.
    """
    match = _compare(stored, merge, as_base)
    if match.kind == "same":
        return None
    return match.reason if match.kind == "other" else f"an older release merged it otherwise: {match.reason}"


def _compare(stored: Manifest, merge: Operation, as_base: bool) -> Match:
    wanted = identity_of(merge, as_base)
    theirs = _identity(migrations.current_contents(stored.contents), as_base)
    if migrations.predates_spec(stored):
        return _compare_older(stored, theirs, merge, wanted)
    if theirs != wanted:
        return Match("other", "; ".join(differences(theirs, wanted)))
    if stored.merge_revision != MERGE_REVISION:
        return Match("outdated", "this release corrects every merge")
    return Match("same")


def _compare_finished(stored: Manifest, model: FinishedModel) -> Match:
    if stored.key != model.key:
        found = differences(migrations.current_contents(stored.contents), model.describe().contents)
        return Match("other", "; ".join(found) or "it was made in another way")
    for name, content in model.extra.items():
        # A user's card stays where the model is written again, and the manifest then does not list it.
        is_users = name not in stored.files and is_card_or_licence(name) and model.extra.keys() & stored.files.keys()
        if not is_users and (name not in stored.files or stored.files[name].sha256 != sha256_of(content)):
            return Match("outdated", f"its {name} differs")
    own_files = model.describe().files  # empty for a look-up that only asks whether the destination is free
    unwanted = [name for name in stored.files if own_files and name not in own_files and name not in model.extra]
    if unwanted:
        return Match("outdated", f"its {unwanted[0]} is no longer wanted")
    return Match("same")


def _compare_older(stored: Manifest, theirs: Identity, merge: Operation, wanted: Identity) -> Match:
    """An older key cannot be compared with today's, so the tensors' inputs and the planned side files are."""
    ignore_base = isinstance(merge, AdapterMerge) and merge.inputs.base_was_chosen
    ignore_base &= getattr(stored, "base_model", None) == merge.labels[0]
    if not migrations.is_of_same_command(stored, theirs, wanted, ignore_base):
        return Match("other", "; ".join(differences(_comparable(theirs), _comparable(wanted))) or "a file differs")
    side_files = {name: sha256_of(file) for name, file in merge.make_plan().side_files.items()}
    needless = tuple(migrations.needless_files(stored, side_files))
    reason = migrations.other_tensors(theirs, wanted) or merge.why_older_merge_differs(stored)
    if reason is None and merge.recipe.rounding == "auto" and _lost_change(stored):
        reason = "its rounding lost the change"
    if reason is None and stored.files:  # a merge inside a server lists no files
        name = migrations.other_side_file(stored, side_files)
        reason = f"its {name} is not the one that we write now" if name else None
    return Match("outdated", reason, needless) if reason else Match("same", needless=needless)


def _lost_change(stored: Manifest) -> bool:
    """The first two releases always rounded to nearest, and the third gave up on the faintest tensors."""
    if migrations.is_older(stored):
        return share_if_lost(stored) is not None
    return lost_what_auto_now_keeps(stored)


def changed_inputs(stored: Manifest, merge: Operation) -> list[str]:
    """Name each input file that is not what it was when the manifest's merge was made."""
    theirs = _identity(migrations.current_contents(stored.contents), as_base=False)
    ours = identity_of(merge)
    if migrations.predates_spec(stored):
        if migrations.is_of_same_command(stored, theirs, ours | {"options": theirs["options"]}, ignore_base=False):
            return []
        theirs = _comparable(theirs)
        ours = _comparable(ours)
    no_files: Identity = {"options": {}, "run": {}}
    return differences(theirs | no_files, ours | no_files)


def identity_of(merge: Operation, as_base: bool = False) -> Identity:
    """Return all that decides the model, as plain JSON. With `as_base`, the last checkpoint's weights are left out."""
    return _identity(merge.contents, as_base)


def _identity(contents: Mapping[str, Any], as_base: bool) -> Identity:
    identity = {name: part for name, part in contents.items() if name != "how"}
    if as_base and identity.get("adapters"):
        *earlier, last = identity["adapters"]
        identity["adapters"] = [*earlier, _without_tensors(last)]
    elif as_base and "model" in identity:
        identity["model"] = _without_tensors(identity["model"])
    return identity


def _without_tensors(files: Mapping[str, Any]) -> dict[str, Any]:
    of_tensors = {*migrations.tensor_files(files), "adapter_name", "layers"}
    return {name: digest for name, digest in files.items() if name not in of_tensors}


def setup_of(contents: Mapping[str, Any], ignoring_scale: bool) -> Identity:
    """Return what the rows of a sweep must share to be compared: the base, the first stages and the options.

    `contents` may be from a manifest of any release.
    """
    setup = _comparable(migrations.current_contents(dict(contents)))
    if "model" in setup:  # its key has the base's weights only if it is scaled
        del setup["model"]
        of_tensors = migrations.tensor_files(setup["base"])
        setup["base"] = {name: digest for name, digest in setup["base"].items() if name not in of_tensors}
    setup["adapters"] = setup.get("adapters", [])[:-1]
    if ignoring_scale:
        setup["options"] = setup["options"] | {"scale": [1.0] * len(setup["options"]["scale"])}
    return setup


def _comparable(identity: Identity) -> Identity:
    """Keep what every release has hashed in the same way: the options, and the files that a loader knows by name."""
    result: Identity = {}
    for name, part in identity.items():
        if name == "adapters":
            result[name] = [migrations.model_files(files) for files in part]
        elif name == "options":
            result[name] = part
        elif name not in ("run", "how"):
            result[name] = migrations.model_files(part)
    return result


def differences(stored: Identity, wanted: Identity) -> list[str]:
    """Name each file, option and setting in which two identities differ."""
    optional = {"run", "tokenizer"}
    if stored.keys() - optional != wanted.keys() - optional or not isinstance(stored.get("options", {}), dict):
        return ["it is another kind of merge"]
    found = []
    for part in wanted | stored:
        theirs = stored.get(part, {})
        ours = wanted.get(part, {})
        if part == "options":
            found += _other_options(theirs, ours)
        elif part == "adapters":
            found += _other_adapters(theirs, ours)
        elif part == "run":
            found += _other_settings(theirs, ours)
        else:
            found += _other_files(_OWNERS.get(part, part), theirs, ours)
    if len(found) > _SHOWN:
        return [*found[:_SHOWN], f"and {len(found) - _SHOWN} more"]
    return found


def _other_options(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    def shown(options: Mapping[str, Any], name: str) -> str:
        value = options.get(name)
        if name == "rounding" and "scale" in options:
            value = _ROUNDING_FLAGS.get(str(value), value)
        if isinstance(value, list):
            value = ",".join(f"{item:g}" if isinstance(item, float) else str(item) for item in value)
        return "not set" if value in (None, "") else str(value)

    names = [name for name in {**wanted, **stored} if stored.get(name) != wanted.get(name)]
    return [f"{flag_of(name)} was {shown(stored, name)} and is {shown(wanted, name)} now" for name in names]


def _other_adapters(stored: list[Any], wanted: list[Any]) -> list[str]:
    if len(stored) != len(wanted):
        return [f"the number of adapters was {len(stored)} and is {len(wanted)} now"]
    found = []
    for number, (theirs, ours) in enumerate(zip(stored, wanted, strict=True), 1):
        found += _other_files("the adapter" if len(wanted) == 1 else f"adapter {number}", theirs, ours)
    return found


def _other_files(owner: str, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    found = []
    for name in {**wanted, **stored}:
        theirs = stored.get(name)
        ours = wanted.get(name)
        shown = {"weights": "weights file", "extra_weights": "file of extra weights"}.get(name, name)
        if theirs == ours:
            continue
        if isinstance(theirs, dict) or isinstance(ours, dict):
            found += _other_files(owner, theirs or {}, ours or {})
        elif name == "adapter_name":
            found.append(f"--adapter-name was {theirs or 'not set'} and is {ours or 'not set'} now")
        elif theirs is None:
            found.append(f"{owner}'s {shown} is new")
        else:
            found.append(f"{owner}'s {shown} " + ("is gone" if ours is None else "differs"))
    return found


def _other_settings(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    found = []
    for name in {**wanted, **stored}:
        theirs = stored.get(name)
        ours = wanted.get(name)
        if theirs == ours:
            continue
        if isinstance(theirs, dict) or isinstance(ours, dict):
            found += _other_settings(theirs or {}, ours or {})
        else:
            found.append(f"the run's {name} was {theirs!r:.40} and is {ours!r:.40} now")
    return found
