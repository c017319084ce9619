"""Tinker. A checkpoint is downloaded into a folder, and is named after its step, as 000100."""

import json
import re
from contextlib import suppress
from typing import Any

from peft_materialize.common.files.text import CONFIG_LIMIT
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.formats.tensors.sources import Part, Source, Tensors

from .format import TrainerFormat

_LIST = "checkpoints.jsonl"
_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<matrix>w[123])\.lora_A\.weight")


def rewrite_tensors(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    """Its head is `unembed_tokens`. Its experts are 3-D factors, of which one may be shared by all experts."""
    if str(config.get("peft_type") or "LORA").upper() != "LORA":
        return tensors
    result = {re.sub(r"^(?:.*\.)?unembed_tokens\.", "lm_head.", key): source for key, source in tensors.items()}
    for key in list(result):
        match, partner = _EXPERTS.fullmatch(key), key.replace(".lora_A.", ".lora_B.")
        if not match or partner not in result:
            continue
        pair = {"A": result[key], "B": result[partner]}
        counts = {source.shape[0] if len(source.shape) == 3 else 0 for source in pair.values()}
        if 0 in counts or len(counts - {1}) != 1:
            continue
        del result[key], result[partner]
        for expert in range(max(counts)):
            for letter, source in pair.items():
                name = f"{match['experts']}.{expert}.{match['matrix']}.lora_{letter}.weight"
                result[name] = _matrix(source, expert % source.shape[0])
    return result


def _matrix(stack: Source, index: int) -> Source:
    return Part(stack.shape[1:], stack, index * (stack.numel // stack.shape[0]))


def listed_steps(run: Subfolder) -> dict[str, int]:
    """The names in the run's checkpoints.jsonl. `batch` starts again in each epoch, so `final` comes after the rest."""
    if _LIST not in run.files:
        return {}
    file, steps = run.open(_LIST), dict[str, int]()
    for line in file.read(0, min(file.size, CONFIG_LIMIT)).splitlines():
        with suppress(ValueError, KeyError, TypeError):  # the last may still be being written
            record = json.loads(line)
            name, after = str(record["name"]), max(steps.values(), default=-1) + 1
            steps[name] = int(name) if name.isdigit() else max(int(record.get("batch") or 0), after)
    return steps


FORMAT = TrainerFormat(
    step_names=(r"(\d{6})",),
    run_folders=("sampler_weights",),
    harmless=(r"checkpoint_complete",),
    rewrite_tensors=rewrite_tensors,
)
