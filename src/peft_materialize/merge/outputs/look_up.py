"""Decides what to do about whatever lies at a destination: take it as a hit, build, or refuse.

`look_up` is the one place for that, whether the destination is a folder, the cache, a bucket or a Hub repo. It changes
nothing, and reads files only through `Listing.find_changed`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.locations.side_files import holds_weights, is_card_or_licence
from peft_materialize.merge.checks.hashes import stray_settings, stray_weights
from peft_materialize.merge.identity import Match
from peft_materialize.merge.manifest import FileRecord, Manifest

OTHER_PATH = "choose another output path"
Change = Literal["missing", "edited"]


@dataclass(frozen=True)
class Listing:
    """What lies at a destination."""

    # A folder can keep a user's version of a file aside, so it is repaired without --overwrite. A bucket cannot.
    # An entry of the cache is ours by its name. A repo keeps its history, so --overwrite may replace any model there.
    kind: Literal["folder", "cache", "bucket", "repo"]
    label: str
    names: Collection[str]  # of all its files
    manifest: Manifest | None
    # Takes files of the manifest, and returns those that are not what it says.
    find_changed: Callable[[Mapping[str, FileRecord]], Mapping[str, Change]]
    unlisted: Collection[str] = ()  # files of ours that no manifest lists, such as those of an upload that was killed


@dataclass(frozen=True)
class Hit:
    """The wanted model is there, whole."""

    manifest: Manifest
    needless: tuple[str, ...] = ()  # files that an older release copied, and that are to be removed


@dataclass(frozen=True)
class Build:
    """The model has to be written."""

    replacing: frozenset[str] = frozenset()  # the files that go
    users_own: tuple[str, ...] = ()  # those among them that a user edited or added, of which a folder keeps a copy
    kept_cards: frozenset[str] = frozenset()  # a user's card or licence for this very model, which stays in place
    has_other_files: bool = False  # whether some of a user's files stay
    needless: tuple[str, ...] = ()  # those among `replacing` that an older release should not have copied


@dataclass(frozen=True)
class Refuse:
    """The destination holds something that must stay."""

    message: str
    hint: str


def look_up(listing: Listing, match: Match | None, overwrite: bool) -> Hit | Build | Refuse:
    """`match` says how the listing's manifest relates to the wanted merge. It is None if there is no manifest."""
    manifest = listing.manifest
    listed = dict(manifest.files) if manifest else {}
    own = {*listing.unlisted, *listed, *([MANIFEST] if manifest else [])}
    foreign = sorted(name for name in listing.names if name not in own)
    # A repo's subfolders hold other formats of the model, which a loader never takes in place of ours.
    weights = stray_weights([name for name in foreign if listing.kind != "repo" or "/" not in name])
    settings = stray_settings(foreign)
    needless = match.needless if match else ()
    is_this_model = match is not None and match.kind != "other"

    changed: Mapping[str, Change] = {}
    if manifest and match and match.kind == "same":
        of_model = {
            name: record for name, record in listed.items() if not is_card_or_licence(name) and name not in needless
        }
        changed = listing.find_changed(of_model)
        if not (changed or weights or settings):
            return Hit(manifest, needless)

    if listing.kind == "repo":
        return _look_up_repo(listing, match, [*weights, *settings], changed, overwrite)
    refusal = _refusal(listing, match, foreign, weights, settings, overwrite)
    if refusal:
        return refusal

    if manifest and (is_this_model or listing.kind == "folder"):
        unchecked = {name: record for name, record in listed.items() if name not in changed}
        if match and match.kind == "same":
            unchecked = {name: record for name, record in unchecked.items() if name not in of_model}
        changed = {**changed, **listing.find_changed(unchecked)}
    edited = [name for name, change in changed.items() if change == "edited"]
    cards = [name for name in (*edited, *foreign) if is_card_or_licence(name)]
    kept_cards = frozenset(cards if is_this_model or listing.kind == "cache" else ())
    edited_model = [name for name in edited if name not in kept_cards]
    if listing.kind == "bucket" and edited_model and not overwrite:
        message = f"{listing.label} holds this merge, with an edited {edited_model[0]}"
        return Refuse(message, f"pass --overwrite to replace it, or {OTHER_PATH}")
    added = [name for name in (*settings, *cards) if name in foreign and name not in kept_cards]
    # An entry of the cache is safe to delete, and its shards may be shared with other entries.
    users_own = added if listing.kind == "cache" else [*edited_model, *added]
    replacing = frozenset({*own, *added} - kept_cards)
    has_other_files = bool(foreign or kept_cards)
    return Build(replacing, tuple(users_own), kept_cards, has_other_files, needless)


def _refusal(
    listing: Listing, match: Match | None, foreign: list[str], weights: list[str], settings: list[str], overwrite: bool
) -> Refuse | None:
    """Return the reason why a folder or a bucket cannot take the merge, if there is one."""
    label = listing.label
    is_ours = listing.manifest is not None or listing.kind == "cache"
    if is_ours and weights:
        return Refuse(f"{label} holds {weights[0]}: weights that materialize did not write", "move that file away")
    if listing.kind == "cache":
        return None
    if is_ours and settings and listing.kind == "bucket":
        message = f"{label} holds {settings[0]}, which a loader would read, and materialize did not write"
        return Refuse(message, "move that file away")
    is_this_model = match is not None and match.kind != "other"
    if match and not is_this_model and not overwrite:
        return Refuse(
            f"{label} holds {_other_merge(listing, match)}", f"pass --overwrite to replace it, or {OTHER_PATH}"
        )
    if is_this_model and listing.kind == "folder":
        return None
    # A card for this very model stays. A folder keeps a card for another one aside.
    may_stay = is_this_model or (is_ours and listing.kind == "folder")
    in_the_way = [name for name in foreign if not (may_stay and is_card_or_licence(name))]
    if not in_the_way:
        return None
    state = "cannot be replaced" if is_ours else "is not empty and is not a merge"
    message = f"{label} {state}: it holds {in_the_way[0]}, which materialize did not write"
    return Refuse(message, f"move it away, or {OTHER_PATH}")


def _look_up_repo(
    listing: Listing, match: Match | None, loaded: list[str], changed: Mapping[str, Change], overwrite: bool
) -> Build | Refuse:
    """`loaded` has the files that a loader would read and that we did not write. Even a tokenizer needs --overwrite."""
    holds_model = bool(loaded) or any(holds_weights(name) or name == MANIFEST for name in listing.names)
    if overwrite or not holds_model:
        listed = listing.manifest.files if listing.manifest else {}
        return Build(frozenset({*loaded, *listed}), needless=match.needless if match else ())
    if match is None:
        held = "a model"
    elif match.kind == "other":
        held = f"a model, which is {_other_merge(listing, match)}"
    elif match.kind == "outdated":
        held = f"a model that is an earlier form of this one: {match.reason}"
    elif loaded:
        held = f"this merge, but {min(loaded)} was added since"
    else:
        name, change = next(iter(changed.items()))
        held = f"this merge, but {name} was {'removed' if change == 'missing' else 'edited'} since"
    return Refuse(f"{listing.label} already holds {held}", "pass --overwrite to replace it")


def _other_merge(listing: Listing, match: Match) -> str:
    if listing.manifest and not listing.manifest.files:
        return match.reason
    made_of = [getattr(listing.manifest, name, "") for name in ("base_model", "adapter")]
    origin = f", of {' and '.join(dict.fromkeys(made_of))}" if all(made_of) else ""
    return f"another merge{origin}: {match.reason}"
