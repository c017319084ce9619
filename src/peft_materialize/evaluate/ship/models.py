"""The model to ship: the merge that was scored, or a smaller copy of it."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from peft_materialize.common.errors import CheckFailed, MaterializeError
from peft_materialize.common.files.cache_folder import cache_folder
from peft_materialize.common.files.digests import InputFile, LocalFile, digest_of, sha256_of
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.hashing import Hashing
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.staging import Staging
from peft_materialize.common.locations.locate import exists
from peft_materialize.common.locations.location import pinned
from peft_materialize.common.locations.side_files import CARD
from peft_materialize.common.options.recipe import make_recipe
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.evaluators.command import check_command
from peft_materialize.evaluate.decide.commands import merge_options, scored_merge
from peft_materialize.evaluate.inputs.reader import InputReader
from peft_materialize.evaluate.inputs.task import command_task
from peft_materialize.evaluate.results.rows import Row
from peft_materialize.merge.cache.entries import remove_entry
from peft_materialize.merge.identity import why_outdated
from peft_materialize.merge.manifest import FileRecord, MergeManifest, key_of, read_manifest
from peft_materialize.merge.outputs.model_card import front_matter, hub_id_of_base, licence_of
from peft_materialize.merge.pipeline import Merge, held_in_cache, open_merge

from .convert import missing_weights, model_files, run_converter
from .settings import Shipment

SHIPPED = ".shipped"  # in a results folder: what lets a rerun skip the merge, the conversion and the scoring
_NAMES_INPUTS = ("extra_weights", "ignore_file", "tokenizer")  # options of a merge
_FOLDERS_OF_PATH = re.compile(r"(?<![\w.@-])(?:\w+://|~?/)(?:[^\s/'\"]+/)+")
_SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?$")
_PIPELINE_TAG = re.compile(r"[a-z]+(-[a-z0-9]+)+")


@dataclass(frozen=True)
class Origin:
    """What a card says of the base."""

    name: str
    hub_id: str | None
    licence: dict[str, str]
    pipeline_tag: str


@dataclass(frozen=True)
class Model:
    """A model's files, by their manifest. That names no local folder, and lists no card."""

    manifest: MergeManifest
    origin: Origin
    scored_key: str  # of the merge that the sweep scored


class ModelSource:
    """Opening one checks that the row's checkpoint still gives the model that was scored. It writes nothing."""

    def __init__(self, row: Row, shipment: Shipment, progress: Progress) -> None:
        self._shipment = shipment
        self._progress = progress
        scored = scored_merge(row)
        if not scored:
            raise CheckFailed(f"{row.name} keeps no {MANIFEST}, so what was scored is unknown", "sweep it with --redo")
        self._scored_key = scored.key
        self.merge = _open_as_scored(row, scored, shipment, progress)
        self.method: str | None = None  # of making it smaller
        self._converted: dict[str, Any] = {}
        if shipment.convert:
            check_command(shipment.convert)
            self.method = "convert"
            self._converted = {"--convert": {"command or data": _conversion_id(shipment, row.results)}}
        elif shipment.quantize == "fp8" and self.merge.recipe.quantize != "fp8":
            self.method = "fp8"
            self.merge = _in_fp8(self.merge, progress)
        elif shipment.quantize not in ("none", self.merge.recipe.quantize):
            raise MaterializeError(f"{row.name} was not scored with --quantize {shipment.quantize}", "drop that flag")
        self._contents = self.merge.contents | self._converted
        self.key = key_of(self._contents)
        self.folder = row.results / SHIPPED / self.key[:16]
        self._origin = _origin_of(self.merge)

    def placeholder(self) -> MergeManifest:
        """Return a manifest with no files, which is enough to ask whether a destination can take the model."""
        return MergeManifest(key=self.key, contents=self._contents, base_model=self._origin.name)

    def recall(self) -> Model | None:
        """Return the model as an earlier `ship` made it. Its files are at that one's destination, if anywhere."""
        with suppress(OSError, MaterializeError):
            manifest = read_manifest(self.folder)
            if isinstance(manifest, MergeManifest) and manifest.key == self.key and manifest.files:
                return Model(manifest, self._origin, self._scored_key)
        return None

    @contextmanager
    def built(self) -> Iterator[tuple[Model, Path]]:
        """Yield the model and the folder that holds it. Nothing of it is left in the cache afterwards."""
        was_cached = True
        try:
            with held_in_cache(self.merge) as merged:
                was_cached = merged.cached
                assert merged.path
                manifest = msgspec.convert(merged.manifest, MergeManifest)
                manifest = replace(
                    manifest, files={name: file for name, file in manifest.files.items() if name != CARD}
                )
                if not self._shipment.convert:
                    yield self._remembered(manifest), merged.path
                    return
                with Staging(cache_folder("conversions-v1") / "model") as staging:
                    folder, manifest = self._convert(merged.path, manifest, staging.path / "model")
                    yield self._remembered(manifest), folder
        finally:
            if not was_cached:
                remove_entry(self.merge.key)

    def _convert(self, merged: Path, manifest: MergeManifest, output: Path) -> tuple[Path, MergeManifest]:
        self.folder.mkdir(parents=True, exist_ok=True)
        folder = run_converter(self._shipment.convert, merged, output, self.folder / "convert.log", self._progress)
        names = model_files(folder, merged, manifest.files)
        findings = self._shipment.policy.enforce(missing_weights(folder, merged))
        files: dict[str, InputFile] = {name: LocalFile(folder / name) for name in names}
        Hashing(files.values(), rehash=True).run(self.merge.recipe.workers, self._progress)
        # What was measured of the merge's tensors does not hold for the converter's.
        return folder, replace(
            manifest.with_findings([*manifest.findings, *findings]),
            key=self.key,
            contents=self._contents,
            files={name: FileRecord(sha256_of(file), file.size) for name, file in files.items()},
            tensors={},
            delta_kept=None,
            logits=UNSET,
        )

    def _remembered(self, manifest: MergeManifest) -> Model:
        manifest = _without_folders(manifest, self._origin.name)
        with suppress(OSError):  # the results may be read-only, and then a rerun merges again
            self.folder.mkdir(parents=True, exist_ok=True)
            replace_file(self.folder / MANIFEST, manifest.as_bytes())
        return Model(manifest, self._origin, self._scored_key)


def _open_as_scored(row: Row, scored: MergeManifest, shipment: Shipment, progress: Progress) -> Merge:
    """Open the merge with the flags that were scored. Those that run code or name a device are the user's alone."""
    checkpoint = row.joined().path
    if not exists(checkpoint):
        raise CheckFailed(f"{checkpoint} is gone, or on another machine", "restore it, or sweep it where it now lies")
    options = merge_options(row, scored)
    options["base"] = pinned(scored.base_model, scored.base_commit)
    if "adapter" in options:
        options["adapter"] = [*(pinned(stage.path, stage.commit) for stage in scored.adapters[:-1]), str(checkpoint)]
    options |= {name: scored.options.get(name) for name in ("max_shard_size", "allow_partial")}
    # --base finds a base that has moved. If it names the same one, as a sweep's recipe does, the scored commit stays.
    given = {
        name: value for name, value in shipment.merge_options.items() if (name, value) != ("base", scored.base_model)
    }
    merge = open_merge(make_recipe(options | given), progress)
    merge.hash_inputs()
    reason = why_outdated(scored, merge)
    if reason:
        raise CheckFailed(f"{row.name} no longer gives the model that was scored: {reason}", "sweep again")
    return merge


def _in_fp8(scored: Merge, progress: Progress) -> Merge:
    merge = open_merge(dataclasses.replace(scored.recipe, quantize="fp8"), progress)
    merge.hash_inputs()
    of_inputs = [name for name in scored.contents if name not in ("options", "how")]
    if any(merge.contents.get(name) != scored.contents[name] for name in of_inputs):
        raise CheckFailed(f"{merge.labels[-1]} changed while it was being read", "sweep again")
    return merge


def _conversion_id(shipment: Shipment, results: Path) -> str:
    """Return a digest of the converter's command and of the files that it names, such as its calibration data."""
    task = command_task(shipment.convert)
    return digest_of([task.command, task.binary, InputReader(task, results).read()])


def _origin_of(merge: Merge) -> Origin:
    """A local base is named by the Hub id that it came from, if that is known, and otherwise by its folder's name."""
    label = merge.labels[0]
    hub_id = hub_id_of_base(merge)
    snapshot = _SNAPSHOT.search(label)
    if snapshot:
        hub_id = f"{snapshot[1]}/{snapshot[2]}"
    elif hub_id and hub_id != label.partition("@")[0] and label.endswith(f"/{hub_id}") and Path(hub_id).exists():
        hub_id = None  # the adapter names a relative path, such as models/llama
    card = merge.cards().get(CARD, b"")
    tag = str(front_matter(card).get("pipeline_tag"))
    if not _PIPELINE_TAG.fullmatch(tag):
        tag = "text-generation"
    licence = {name: value for name, value in licence_of(card).items() if isinstance(value, str)}
    return Origin(hub_id or _last_part(label), hub_id, licence, tag)


def _last_part(place: str) -> str:
    return place.rstrip("/").rpartition("/")[2]


def _without_folders(manifest: MergeManifest, base_name: str) -> MergeManifest:
    """Name each input by its last part alone, also inside the findings. One from the Hub keeps its id."""
    names = {stage.path: stage.path if stage.commit else _last_part(stage.path) for stage in manifest.adapters}
    names.setdefault(manifest.adapter, _last_part(manifest.adapter))
    names[manifest.base_model] = base_name

    def scrubbed(text: str) -> str:
        for place in sorted(
            filter(None, names), key=len, reverse=True
        ):  # these may have spaces, which end a match below
            text = text.replace(place, names[place])
        return _FOLDERS_OF_PATH.sub("", text)

    def last_parts(value: Any) -> Any:
        return [_last_part(item) for item in value] if isinstance(value, list) else _last_part(value)

    findings, plan_findings = (
        [replace(found, message=scrubbed(found.message), hint=scrubbed(found.hint)) for found in own]
        for own in (manifest.findings, manifest.plan_findings)
    )
    inputs = {name: last_parts(value) for name, value in manifest.options.items() if name in _NAMES_INPUTS and value}
    return replace(
        manifest.with_findings(findings),
        plan_findings=plan_findings,
        base_model=base_name,
        adapter=names[manifest.adapter],
        model=_last_part(manifest.model) if manifest.model else UNSET,
        adapters=[replace(stage, path=names[stage.path]) for stage in manifest.adapters],
        options=manifest.options | inputs,
        used_files=[{scrubbed(name): role for name, role in used.items()} for used in manifest.used_files],
    )
