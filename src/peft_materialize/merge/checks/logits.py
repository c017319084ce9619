"""Running the output, the live PEFT model and the base on the same prompts, one model in memory at a time.

The live model's adapters stay unmerged, so none of the engines' arithmetic takes part. Where the trainer left a
record, the live model must match that too, which takes our reading of the files out of it.
"""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from peft_materialize.common.errors import CheckFailed, MaterializeError, library_errors
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.formats.architecture.configs import text_settings
from peft_materialize.formats.architecture.quiet import using_peft
from peft_materialize.merge.compute.kernels.precision import exact_arithmetic
from peft_materialize.merge.inputs.adapters.record import Sample, TrainerRecord
from peft_materialize.merge.inputs.base import CONFIG, open_base
from peft_materialize.merge.inputs.loading import load_model
from peft_materialize.merge.manifest import LogitReport
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.operation import Operation

from .combined_reference import combined_model
from .layer_by_layer import load_by_layer
from .memory import check_fits_in_memory, goes_by_layer
from .prompts import read_prompts
from .quantized_base import quantized_alike
from .reference import Loader, plain_base, trained_model
from .sampling import NOISE, listed_report, logits_of, sample_of, token_batches
from .trainer_record import check_reading, computed, record_for, recorded
from .verification import describe_logits

_ROUNDING_HINT = "if the change is faint, rounding hides it: use --dtype float32, and serve in that dtype"
_FP8_HINT = "FP8's own error may be large beside the training: drop --quantize fp8, or use keep on a quantized base"
Batches = list[tuple[str | None, list[int]]]


def _batches(folder: Path, merge: AdapterMerge, record: TrainerRecord | None) -> Batches:
    from transformers import AutoTokenizer

    recipe, binding = merge.recipe, merge.bindings[-1]
    layout, embedding = binding.layout, f"{binding.layout.input_embedding}.weight"
    if embedding not in layout.shapes or layout.modules[layout.input_embedding] != "embedding":
        raise MaterializeError(
            f"{folder} does not take text, so its logits cannot be checked", "check its hashes alone"
        )
    size = layout.shapes[embedding][0]
    with library_errors(f"cannot load the tokenizer of {folder}", "a logit check needs the base's tokenizer files"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code)
        if record:
            return [(sample.text, sample.tokens) for sample in record.samples]
        rare = {index for rows in binding.rows.values() for index in rows.indices[:32]}
        rare |= set(range(binding.resized.get(embedding, size), size)[:32])
        batches = token_batches(tokenizer, read_prompts(recipe.prompts) if recipe.prompts else None, size, rare)
    if not batches:
        raise MaterializeError(f"the tokenizer of {folder} makes no token of {recipe.prompts}", "give other prompts")
    return batches


@contextmanager
def running(name: str, load: Callable[[], Any], merge: Operation) -> Iterator[Any]:
    merge.progress.on_stage(f"running {name}", 0)
    gc.collect()
    with library_errors(f"cannot run {name}", "check its hashes alone"):
        model = load().eval()
        _set_pad_id(model, merge)
        yield model
        model.to("meta")  # frees it, though the caller still has its name


def _set_pad_id(model: Any, merge: Operation) -> None:
    """A classifier scores the last token that is not padding. A new token's id cannot be set before loading."""
    config = side_object(merge.plan.side_files, CONFIG)
    for live, stated in ((model.config, config), (model.config.get_text_config(), text_settings(config))):
        if stated.get("pad_token_id") is not None:
            live.pad_token_id = stated["pad_token_id"]


def loader_for(operation: Operation) -> Loader:
    return (
        load_by_layer if goes_by_layer(operation) else lambda base, config: load_model(base, config, operation.recipe)
    )


def _live_model(merge: AdapterMerge) -> Any:
    if merge.recipe.combine:
        return combined_model(merge.inputs.base, merge.bindings, merge.recipe, merge.plan, loader_for(merge))
    return trained_model(merge.inputs.base, merge.bindings, merge.recipe.scale, loader_for(merge))


def _plain_base(merge: AdapterMerge) -> Any:
    return plain_base(quantized_alike(merge.inputs.base, merge.plan, merge.kernel), merge.bindings, loader_for(merge))


def reference_samples(folder: Path, merge: AdapterMerge) -> tuple[list[Sample], Literal["trainer", "peft"]]:
    """What the model in `folder` should give, for comparing a server with. A record makes it load no model."""
    if record := record_for(merge):
        return record.samples, "trainer"
    with using_peft(), exact_arithmetic():
        batches = _batches(folder, merge, None)
        prompts = [tokens for _, tokens in batches]
        with running("the live PEFT model", lambda: _live_model(merge), merge) as model:
            live = list(logits_of(model, prompts))
        with running("the base", lambda: _plain_base(merge), merge) as model:
            both = zip(batches, live, logits_of(model, prompts), strict=True)
            return [sample_of(*batch, on, off) for batch, on, off in both], "peft"


def check_logits(folder: Path, merge: AdapterMerge) -> LogitReport:
    """Raises unless KL(live ‖ output) is at most the tolerance times KL(live ‖ base)."""
    check_fits_in_memory(merge)
    recipe, record, output = merge.recipe, record_for(merge), open_base(LocalFolder(folder))
    with using_peft(), exact_arithmetic(), tempfile.TemporaryDirectory() as scratch:
        saved = {Path(scratch, str(index)): tokens for index, (_, tokens) in enumerate(_batches(folder, merge, record))}
        with running("the live PEFT model", lambda: _live_model(merge), merge) as model:
            for path, logits in zip(saved, logits_of(model, list(saved.values())), strict=True):
                torch.save(logits.clone(), path)
            if record:
                check_reading(model, record, recipe.tolerance)
        with running("the output", lambda: loader_for(merge)(output, output.config), merge) as model:
            kl, top1, positions = _distance(model, saved)
            listed = computed(model, record) if record else []
        with running("the base", lambda: _plain_base(merge), merge) as model:
            base_kl, base_top1, _ = _distance(model, saved)
    report = LogitReport(
        kl, base_kl, kl / base_kl if base_kl > NOISE else None, top1, base_top1, positions, recipe.tolerance,
        conclusive=base_kl > NOISE and kl <= recipe.tolerance * base_kl, reference="peft",
    )  # fmt: skip
    if not kl <= max(recipe.tolerance * base_kl, NOISE):
        raise CheckFailed(
            f"the output's logits differ from the live PEFT model's: {describe_logits(report)}",
            _FP8_HINT if recipe.quantize == "fp8" else _ROUNDING_HINT,
        )
    if record is None:
        return report
    on, off = recorded(record, "on"), recorded(record, "off")  # these figures include the trainer's noise
    return listed_report(on, off, listed, recipe.tolerance, report.conclusive, "trainer")


def _distance(model: Any, saved: dict[Path, list[int]]) -> tuple[float, float, int]:
    """The mean KL from the live model, the share of positions with its top token, and their number."""
    kl, agreeing, positions = 0.0, 0, 0
    for path, logits in zip(saved, logits_of(model, list(saved.values())), strict=True):
        for rows in zip(torch.load(path, weights_only=True), logits, strict=True):
            live, other = (row.double().log_softmax(-1) for row in rows)
            kl += float(torch.where(live.isneginf(), 0, live.exp() * (live - other)).sum())
            agreeing, positions = agreeing + int(live.argmax() == other.argmax()), positions + 1
    return kl / positions, agreeing / positions, positions
