"""Tinker. A checkpoint is downloaded into a folder, and is named after its step, as in 000100."""

import json
import re
from contextlib import suppress

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.formats.tensors.sources import Part, Source, Tensors
from peft_materialize.merge.inputs.roles import Role

from .trainer import Config, Dialect, Trainer, bytes_in

_END_MARK = "checkpoint_complete"
_HEAD = re.compile(r"^(?:.*\.)?unembed_tokens\.")
_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<matrix>w[123])\.lora_A\.weight")


def detect(folder: Subfolder) -> bool:
    return _END_MARK in folder.files


def _is_its_adapter(config: Config, tensors: Tensors) -> bool:
    """Its head is called `unembed_tokens`, and its experts' factors are stacks named w1, w2 and w3."""
    if str(config.get("peft_type") or "LORA").upper() != "LORA":
        return False
    return any("unembed_tokens." in key or ".experts.w" in key for key in tensors)


def _translate_tensors(tensors: Tensors) -> Tensors:
    """Rename the head, and split the experts' stacks. A stack of one matrix is shared by all experts."""
    result = {_HEAD.sub("lm_head.", key): source for key, source in tensors.items()}
    for a_key in list(result):
        match = _EXPERTS.fullmatch(a_key)
        b_key = a_key.replace(".lora_A.", ".lora_B.")
        if not match or b_key not in result:
            continue
        stacks = {"A": result[a_key], "B": result[b_key]}
        if any(len(stack.shape) != 3 for stack in stacks.values()):
            continue
        counts = {stack.shape[0] for stack in stacks.values()} - {1}
        if len(counts) != 1:
            continue
        del result[a_key], result[b_key]
        for expert in range(counts.pop()):
            for letter, stack in stacks.items():
                name = f"{match['experts']}.{expert}.{match['matrix']}.lora_{letter}.weight"
                result[name] = _matrix(stack, expert % stack.shape[0])
    return result


def _matrix(stack: Source, index: int) -> Source:
    return Part(stack.shape[1:], stack, index * (stack.numel // stack.shape[0]))


def _list_steps(run: Subfolder) -> dict[str, int]:
    """Read the run's checkpoints.jsonl. Its `batch` starts again in each epoch, so `final` is put after the rest."""
    steps: dict[str, int] = {}
    for line in bytes_in(run, "checkpoints.jsonl").splitlines():
        with suppress(ValueError, KeyError, TypeError):  # the last line may still be being written
            entry = json.loads(line)
            name = str(entry["name"])
            after_the_rest = max(steps.values(), default=-1) + 1
            steps[name] = int(name) if name.isdigit() else max(int(entry.get("batch") or 0), after_the_rest)
    return steps


TRAINER = Trainer(
    "Tinker",
    detect,
    files={_END_MARK: Role.TRAINING_STATE},
    step_names=(r"(\d{6})",),
    run_folders=("sampler_weights",),
    list_steps=_list_steps,
    dialect=Dialect(_is_its_adapter, translate_tensors=_translate_tensors),
)
