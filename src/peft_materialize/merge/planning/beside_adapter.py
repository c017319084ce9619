"""What lies beside an adapter, and takes the base to judge: borrowed side files, and files of extra weights."""

from collections.abc import Iterator

from peft_materialize.common.findings import Finding, finding
from peft_materialize.merge.inputs.adapters.extra_weights import is_copy_of_model, role_of
from peft_materialize.merge.inputs.adapters.files import NON_LORA, AdapterFiles
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.borrowed import borrow, checkpoint_around, run_around
from peft_materialize.merge.inputs.roles import MODEL_COPY
from peft_materialize.merge.inputs.trainers.peft import TRAINED_WEIGHTS

_SAVED_AT_THE_END = (NON_LORA, "non_lora_state_dict.bin", "mm_projector.bin")


def settle_beside(files: AdapterFiles, base: Base) -> None:
    """Sets `borrowed` and `extra_weights`."""
    if files.inventory is None:
        return
    borrowed = borrow(files.inventory, files.own_side_files, base.side_files)
    files.borrowed = borrowed.files
    files.run.findings += borrowed.findings

    def model_size() -> int:
        return sum(source.numel for source in base.tensors.values())

    for folder, name in files.run.extra_weights:
        if name in base.side_files or folder.label == base.label:
            continue
        if name == TRAINED_WEIGHTS or not is_copy_of_model(folder.peek(name) or folder.open(name), model_size):
            files.extra_weights.append(folder.open(name))
        elif not MODEL_COPY.fullmatch(name):
            files.run.unused.append((folder.label, name))
    files.run.findings += _weights_only_in_run(files)


def _weights_only_in_run(files: AdapterFiles) -> Iterator[Finding]:
    """LLaVA and its forks save the trained projector once, at the end. A checkpoint before that has only the LoRA."""
    run = run_around(checkpoint_around(files.inventory)[0]) if files.inventory else None
    if run is None or files.trained_beside or files.shards:
        return
    for name in _SAVED_AT_THE_END:
        if name in run.files and (file := run.peek(name)) and role_of(file, files.read) == "weights":
            yield finding("weights-not-saved", f"the run saved {file.label}, and {files.label} has no such weights")
