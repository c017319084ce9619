"""The logit check: running the output, the live PEFT model and the base on the same prompts, one model at a time.

The live model's adapters stay unmerged, so none of the engines' arithmetic takes part. Where the trainer left a
record, the live model must match that too, which takes our reading of the files out of it.
"""

import functools
import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from peft_materialize.common.errors import CheckFailed, MaterializeError, library_errors
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.formats.architecture.configs import text_settings
from peft_materialize.formats.architecture.quiet import using_peft
from peft_materialize.merge.compute.kernels.precision import exact_arithmetic
from peft_materialize.merge.inputs.adapters.record import Sample, TrainerRecord
from peft_materialize.merge.inputs.base import CONFIG, open_base
from peft_materialize.merge.inputs.loading import connect_devices, load_model
from peft_materialize.merge.manifest import LogitReport
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.operation import Operation

from .combined_reference import combined_model
from .layer_by_layer import load_by_layer
from .memory import check_fits_in_memory, goes_by_layer
from .prompts import read_prompts
from .reference import Loader, plain_base, trained_model
from .sampling import NOISE, Prompt, Reference, kl_ratio, listed_report, logits_of, make_prompts, sample_of
from .trainer_record import check_reading, computed_rows, record_for, recorded_rows
from .unwritten import base_in_fp8
from .verification import describe_logits

_ROUNDING_HINT = "if the change is faint, rounding hides it: use --dtype float32, and serve in that dtype"
_FP8_HINT = "FP8's own error may be large beside the training: drop --quantize fp8, or use keep on a quantized base"
_RARE_IDS_OF_A_KIND = 32


class _Distance(NamedTuple):
    """How far a model is from the live model."""

    kl: float  # the mean over positions
    top1_agreement: float  # the share of positions at which both have the same likeliest token
    positions: int


def check_logits(folder: Path, merge: AdapterMerge) -> LogitReport:
    """Check the output in `folder`. Raise unless KL(live ‖ output) is at most the tolerance times KL(live ‖ base)."""
    check_fits_in_memory(merge)
    tolerance = merge.recipe.tolerance
    record = record_for(merge)
    output = open_base(LocalFolder(folder))
    with using_peft(), exact_arithmetic(), tempfile.TemporaryDirectory() as scratch:
        prompts = [prompt.tokens for prompt in _prompts_for(folder, merge, record)]
        # The live model's logits wait on disk, as a large vocabulary's would take much memory.
        live_logits = [Path(scratch, str(index)) for index in range(len(prompts))]
        with running("the live PEFT model", lambda: _live_model(merge), merge) as model:
            for path, logits in zip(live_logits, logits_of(model, prompts), strict=True):
                torch.save(logits.clone(), path)
            if record:
                check_reading(model, record, tolerance)
        with running("the output", lambda: loader_for(merge)(output, output.config), merge) as model:
            of_output = _distance(model, prompts, live_logits)
            output_rows = computed_rows(model, record) if record else []
        with running("the base", lambda: _plain_base(merge), merge) as model:
            of_base = _distance(model, prompts, live_logits)

    report = _report(of_output, of_base, tolerance)
    if record:  # these figures include the trainer's noise
        trained_rows = recorded_rows(record, "on")
        base_rows = recorded_rows(record, "off")
        report = listed_report(trained_rows, base_rows, output_rows, tolerance, report.conclusive, "trainer")
    if not of_output.kl <= max(tolerance * of_base.kl, NOISE):  # NaN fails too
        raise CheckFailed(
            f"the output's logits differ from the live PEFT model's: {describe_logits(report)}",
            _FP8_HINT if merge.recipe.quantize == "fp8" else _ROUNDING_HINT,
        )
    return report


def reference_samples(folder: Path, merge: AdapterMerge) -> tuple[list[Sample], Reference]:
    """Return what the model in `folder` should compute, to compare a server with. With a record, no model is loaded."""
    record = record_for(merge)
    if record:
        return record.samples, "trainer"
    with using_peft(), exact_arithmetic():
        prompts = _prompts_for(folder, merge, None)
        tokens = [prompt.tokens for prompt in prompts]
        with running("the live PEFT model", lambda: _live_model(merge), merge) as model:
            live_logits = list(logits_of(model, tokens))
        with running("the base", lambda: _plain_base(merge), merge) as model:
            both = zip(prompts, live_logits, logits_of(model, tokens), strict=True)
            samples = [sample_of(prompt, on, off) for prompt, on, off in both]
    return samples, "peft"


@contextmanager
def running(name: str, load: Callable[[], Any], merge: Operation) -> Iterator[Any]:
    """Load a model for the block to run, and free it afterwards. `name` names it in the progress and in errors."""
    merge.progress.on_stage(f"running {name}", 0)
    gc.collect()
    with library_errors(f"cannot run {name}", "check its hashes alone"):
        model = load().eval()
        connect_devices(model)
        _set_pad_id(model, merge)
        yield model
        model.to("meta")  # frees it, though the caller still has its name


def loader_for(operation: Operation) -> Loader:
    """Return the function that loads this check's models: whole, or a layer at a time."""
    if goes_by_layer(operation):
        return load_by_layer
    return functools.partial(load_model, how=operation.recipe)


def _prompts_for(folder: Path, merge: AdapterMerge, record: TrainerRecord | None) -> list[Prompt]:
    """Return the record's prompts, or else those of `--prompts` or our own, tokenized by the output's tokenizer."""
    from transformers import AutoTokenizer

    recipe = merge.recipe
    binding = merge.bindings[-1]
    layout = binding.layout
    embedding = f"{layout.input_embedding}.weight"
    if embedding not in layout.shapes or layout.modules[layout.input_embedding] != "embedding":
        raise MaterializeError(
            f"{folder} does not take text, so its logits cannot be checked", "check its hashes alone"
        )
    vocabulary_size = layout.shapes[embedding][0]
    with library_errors(f"cannot load the tokenizer of {folder}", "a logit check needs the base's tokenizer files"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code)
        if record:
            return [Prompt(sample.text, sample.tokens) for sample in record.samples]
        trained_ids = {index for rows in binding.rows.values() for index in rows.indices[:_RARE_IDS_OF_A_KIND]}
        new_ids = range(binding.resized.get(embedding, vocabulary_size), vocabulary_size)[:_RARE_IDS_OF_A_KIND]
        own_texts = read_prompts(recipe.prompts) if recipe.prompts else None
        prompts = make_prompts(tokenizer, own_texts, vocabulary_size, trained_ids | set(new_ids))
    if not prompts:
        raise MaterializeError(f"the tokenizer of {folder} makes no token of {recipe.prompts}", "give other prompts")
    return prompts


def _set_pad_id(model: Any, merge: Operation) -> None:
    """Give the model the output's pad id, as a classifier scores the last token that is not padding.

    A new token's id cannot be set before loading, when the embedding does not have its row yet.
    """
    config = side_object(merge.plan.side_files, CONFIG)
    for live, stated in ((model.config, config), (model.config.get_text_config(), text_settings(config))):
        if stated.get("pad_token_id") is not None:
            live.pad_token_id = stated["pad_token_id"]


def _live_model(merge: AdapterMerge) -> Any:
    if merge.recipe.combine:
        return combined_model(merge.inputs.base, merge.bindings, merge.recipe, merge.plan, loader_for(merge))
    return trained_model(merge.inputs.base, merge.bindings, merge.recipe.scale, loader_for(merge))


def _plain_base(merge: AdapterMerge) -> Any:
    base = base_in_fp8(merge.inputs.base, merge.plan, merge.kernel)
    return plain_base(base, merge.bindings, loader_for(merge))


def _distance(model: Any, prompts: list[list[int]], live_logits: list[Path]) -> _Distance:
    """Run the model, and compare its logits with the live model's, which lie in one file for each prompt."""
    total_kl = 0.0
    agreeing = 0
    positions = 0
    for path, logits in zip(live_logits, logits_of(model, prompts), strict=True):
        for live_row, row in zip(torch.load(path, weights_only=True), logits, strict=True):
            log_p = live_row.double().log_softmax(-1)
            log_q = row.double().log_softmax(-1)
            total_kl += float(torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum())
            agreeing += int(log_p.argmax() == log_q.argmax())
            positions += 1
    return _Distance(total_kl / positions, agreeing / positions, positions)


def _report(output: _Distance, base: _Distance, tolerance: float) -> LogitReport:
    return LogitReport(
        kl=output.kl,
        base_kl=base.kl,
        kl_ratio=kl_ratio(output.kl, base.kl),
        top1_agreement=output.top1_agreement,
        base_top1_agreement=base.top1_agreement,
        positions=output.positions,
        tolerance=tolerance,
        conclusive=base.kl > NOISE and output.kl <= tolerance * base.kl,
        reference="peft",
    )
