"""Running the output, the live PEFT model and the base on the same prompts, one model in memory at a time.

The live model's adapters stay unmerged, so none of the engines' arithmetic takes part.
"""

import gc
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..adapters.binding import Binding
from ..architecture.quiet import using_peft
from ..checkpoints.base import open_base
from ..checkpoints.loading import load_model
from ..checkpoints.location import LocalFolder
from ..errors import CheckFailed, MaterializeError, library_errors
from ..kernels.precision import exact_arithmetic
from ..manifest import LogitReport
from ..operations.adapter_merge import AdapterMerge
from ..options.recipe import Recipe
from .findings import describe_logits
from .prompts import read_prompts
from .quantized_base import quantized_alike
from .reference import plain_base, trained_model

_MAX_TOKENS = 256
# Below this KL, two models differ by no more than the order of fp32 additions.
_NOISE = 1e-10
_ROUNDING_HINT = (
    "if delta_kept is low, rounding lost the change: use --dtype float16 or float32, or --rounding stochastic"
)
_FP8_HINT = "FP8's own error may be large beside the training: drop --quantize fp8, or use keep on a quantized base"


def _encode(folder: Path, prompts: list[str], recipe: Recipe, binding: Binding) -> list[list[int]]:
    from transformers import AutoTokenizer

    layout = binding.layout
    if f"{layout.input_embedding}.weight" not in layout.shapes or layout.modules[layout.input_embedding] != "embedding":
        raise MaterializeError(
            f"{folder} does not take text, so its logits cannot be checked", "check its hashes alone"
        )
    size = layout.shapes[f"{layout.input_embedding}.weight"][0]
    with library_errors(f"cannot load the tokenizer of {folder}", "a logit check needs the base's tokenizer files"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code)
        batches = [[token for token in tokenizer(text)["input_ids"][:_MAX_TOKENS] if token < size] for text in prompts]
    if recipe.prompts is None:
        # Ordinary text never has added or specially trained tokens, and a toy vocabulary has none of its words.
        rare = {index for rows in binding.rows.values() for index in rows.indices[:32]}
        rare |= set(range(binding.resized.get(f"{layout.input_embedding}.weight", size), size)[:32])
        if len({token for batch in batches for token in batch}) < 16:
            batches = torch.randint(
                min(size, max(len(tokenizer), 16)), (4, 24), generator=torch.Generator().manual_seed(0)
            ).tolist()
        batches += [batches[0][:8] + sorted(rare)] if rare else []
    if not any(batches):
        raise MaterializeError(f"the tokenizer of {folder} makes no token of {recipe.prompts}", "give other prompts")
    return [batch for batch in batches if batch]


def _logits(model: Any, tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor([tokens], device=next(model.parameters()).device)
    output = model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))
    logits = output.logits if "logits" in output else output[0]
    if logits.shape[-1] == 1:  # a reward model's score, as the chance of one of two outcomes
        logits = torch.cat([logits, torch.zeros_like(logits)], -1)
    result: torch.Tensor = logits.reshape(-1, logits.shape[-1]).cpu()
    return result


def check_logits(folder: Path, merge: AdapterMerge) -> LogitReport:
    """Raises unless KL(live ‖ output) is at most the tolerance times KL(live ‖ base)."""
    base, bindings, recipe, progress = merge.inputs.base, merge.bindings, merge.recipe, merge.progress
    prompts = read_prompts(recipe.prompts)
    output = open_base(LocalFolder(folder))
    with using_peft(), exact_arithmetic(), tempfile.TemporaryDirectory() as scratch:
        batches = _encode(folder, prompts, recipe, bindings[-1])

        def run(name: str, load: Callable[[], Any], use: Callable[[torch.Tensor, Path], Any]) -> list[Any]:
            progress.on_stage(f"running {name}", 0)
            gc.collect()
            with library_errors(f"cannot run {name}", "check its hashes alone"):
                model = load().eval()
                return [use(_logits(model, ids), Path(scratch, str(i))) for i, ids in enumerate(batches)]

        run("the live PEFT model", lambda: trained_model(base, bindings, recipe), torch.save)
        merged = run("the output", lambda: load_model(output, output.config, recipe), _compare)
        untrained = quantized_alike(base, merge.plan, merge.kernel)
        plain = run("the base", lambda: plain_base(untrained, bindings, recipe), _compare)
    positions = sum(count for _, _, count in merged)
    (kl, top1), (base_kl, base_top1) = (
        [sum(row[column] for row in rows) / positions for column in (0, 1)] for rows in (merged, plain)
    )
    report = LogitReport(
        kl, base_kl, kl / base_kl if base_kl > _NOISE else None, top1, base_top1, positions, recipe.tolerance,
        conclusive=base_kl > _NOISE and kl <= recipe.tolerance * base_kl,
    )  # fmt: skip
    if not kl <= max(recipe.tolerance * base_kl, _NOISE):
        raise CheckFailed(
            f"the output's logits differ from the live PEFT model's: {describe_logits(report)}",
            _FP8_HINT if recipe.quantize == "fp8" else _ROUNDING_HINT,
        )
    if not report.conclusive and any(recipe.scale):
        progress.on_warning(
            "the logit check proves nothing: on these prompts the live model is within fp32 noise of the base. "
            "Pass --prompts with text like the training data, and look at delta_kept"
        )
    return report


def _compare(logits: torch.Tensor, saved: Path) -> tuple[float, int, int]:
    """The KL from the live model summed over positions, the positions with its top token, and their number."""
    live = torch.load(saved, weights_only=True).double().log_softmax(-1)
    other = logits.double().log_softmax(-1)
    terms = torch.where(live.isneginf(), 0, live.exp() * (live - other))
    return float(terms.sum()), int((live.argmax(-1) == other.argmax(-1)).sum()), len(live)
