"""Finishes a scan once the base is known: files of tensors are judged, and a tokenizer from outside is added."""

import dataclasses
import shlex
from collections.abc import Iterator, Mapping

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.merge.inputs.adapters.extra_weights import TENSOR_SUFFIXES, read_extra_weights
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.base import CONFIG, Base
from peft_materialize.merge.inputs.roles import Role
from peft_materialize.merge.inputs.trainers import TRAINERS

from .checkpoint import Checkpoint
from .listing import STATE_DICT_NAME, Entry, Verdict, unused_files
from .tokenizers import complete_side_files, with_side_files_listed
from .unknown_tensors import Content, judge_tensors

_VERDICTS: dict[Content, Verdict] = {
    Content.TRAINING_STATE: (Role.TRAINING_STATE, "it holds no weights"),
    Content.VALUE_HEAD: (Role.VALUE_HEAD, "it holds only a value head"),
    Content.COPY: (Role.COPY, "it holds the whole model, or this adapter again"),
    Content.LIVE_STATE: (Role.EXTRA_WEIGHTS, "Trainer saved it, and it has this step's adapter"),
    Content.MODEL_KEYS: (Role.UNKNOWN, "its tensors are keyed like the model's"),
    Content.UNREADABLE: (Role.UNKNOWN, "it is cut short or damaged"),
    Content.FOREIGN: (Role.UNKNOWN, "it has no tensor of the model"),
}


def settle_with_base(checkpoint: Checkpoint, base: Base, tokenizer: Mapping[str, InputFile] | None) -> Checkpoint:
    """Return the checkpoint with its final roles and findings. `tokenizer` has the files of --tokenizer."""
    adapter = checkpoint.adapter
    extra_weights = dict(adapter.extra_weights)
    findings = list(checkpoint.findings)
    entries = []
    unexplained = []
    for entry in checkpoint.entries:
        if entry.file.role == Role.UNKNOWN:
            entry, refusal = _settle_unknown(entry, checkpoint, base)
            if entry.file.role == Role.EXTRA_WEIGHTS:
                extra_weights[entry.leaf] = entry.open()
            elif refusal:
                findings.append(refusal)
            elif _is_unexplained(entry):
                unexplained.append(entry)
        if entry.file.role == Role.VALUE_HEAD and _is_beside_adapter(entry, checkpoint):
            findings.append(_value_head(entry.label))
        entries.append(entry)

    side_files, of_tokenizer = complete_side_files(
        adapter.label, adapter.side_files, checkpoint.surroundings, base.side_files, tokenizer
    )
    entries = with_side_files_listed(entries, side_files, checkpoint.location, is_given=tokenizer is not None)
    adapter = dataclasses.replace(adapter, side_files=side_files, extra_weights=extra_weights)
    findings += [*of_tokenizer, *_weights_only_in_run(checkpoint, adapter), *unused_files(unexplained)]
    return dataclasses.replace(checkpoint, adapter=adapter, entries=tuple(entries), findings=tuple(findings))


def _is_beside_adapter(entry: Entry, checkpoint: Checkpoint) -> bool:
    """A step's folder may also hold a critic or a data loader's state, far from the adapter."""
    folders = checkpoint.surroundings.side_folders if checkpoint.surroundings else ()
    return any(entry.label == f"{folder.label}/{entry.leaf}" for folder in folders)


def _is_unexplained(entry: Entry) -> bool:
    """A copy under a name of the user's own may be the model that was meant, such as an average of steps."""
    is_odd_copy = entry.file.role == Role.COPY and not STATE_DICT_NAME.fullmatch(entry.leaf)
    return entry.file.role == Role.UNKNOWN or is_odd_copy


def _settle_unknown(entry: Entry, checkpoint: Checkpoint, base: Base) -> tuple[Entry, Finding | None]:
    """Return the entry with its final role, and the finding that refuses the merge if the user has to decide."""
    if not _is_beside_adapter(entry, checkpoint):
        return entry.with_role(Role.UNRELATED, "it lies outside the adapter's folders"), None
    is_tensor_file = entry.leaf.endswith(TENSOR_SUFFIXES)
    of_base = set(base.side_files if is_tensor_file else base.location.names()) - {CONFIG}
    if entry.label == f"{base.label}/{entry.leaf}" or entry.leaf in of_base:
        return entry.with_role(Role.UNRELATED, "the base has it too"), None
    if not is_tensor_file:
        return entry, None
    file = entry.peek()
    if file is None and STATE_DICT_NAME.fullmatch(entry.leaf):
        return entry.with_role(Role.COPY, "it has the name of a whole model"), None
    if file is None:
        return entry, finding(
            "download-incomplete", f"{entry.label} may hold trained weights, and was never downloaded"
        )
    content = judge_tensors(file, entry.leaf, checkpoint.adapter, base)
    entry = entry.with_role(*_VERDICTS[content])
    if content not in (Content.MODEL_KEYS, Content.UNREADABLE):
        return entry, None
    name = shlex.quote(entry.file.name)
    message = (
        f"{entry.label} may or may not hold trained weights: {entry.file.reason}, and no trainer gives them that name"
    )
    hint = f"pass --extra-weights {name} to merge it, or --ignore-file {name} if it is no part of the model"
    return entry, finding("weights-unknown", message, hint)


def _value_head(label: str) -> Finding:
    message = (
        f"{label} has a trained value head, which transformers and vLLM have no place for. "
        "The output is the language model alone, and gives no reward"
    )
    return finding("value-head", message)


def _weights_only_in_run(checkpoint: Checkpoint, adapter: AdapterFiles) -> Iterator[Finding]:
    """LLaVA and its forks save the trained projector once, at the end. An earlier checkpoint has only the LoRA."""
    surroundings = checkpoint.surroundings
    if surroundings is None or not surroundings.is_step or adapter.extra_weights or adapter.shards:
        return
    run = surroundings.above
    if run is None:
        return
    for trainer in TRAINERS:
        names = [name for name in run.files if trainer.role_of(name) == Role.EXTRA_WEIGHTS]
        for name in names:
            if name not in adapter.companions and trainer.detect(run) and _may_hold_weights(run.peek(name)):
                message = f"the run saved {run.label}/{name}, and {adapter.label} has no such weights"
                yield finding("weights-not-saved", message)


def _may_hold_weights(file: InputFile | None) -> bool:
    """LLaVA saves an empty dict if only the LoRA was trained."""
    try:
        return bool(file and read_extra_weights(file))
    except MaterializeError:
        return True
