"""ms-swift. With a LoRA it saves no tokenizer and no config: what it changed in them is in args.json alone."""

from collections.abc import Iterator

from ...errors import MaterializeError
from ...findings import finding
from ...sources.location import Subfolder
from .format import RunFacts, TrainerFormat

_ARGUMENTS = "args.json"


def read_run(folder: Subfolder, facts: RunFacts) -> Iterator[str]:
    if _ARGUMENTS not in folder.files:
        return
    file = folder.open(_ARGUMENTS)
    try:
        arguments = file.read_object()
    except MaterializeError:
        return  # it is then named as a file that was not used
    if not arguments.keys() & {"swift_version", "tuner_type", "train_type", "new_special_tokens", "rope_scaling"}:
        return
    yield _ARGUMENTS
    tokens, rope = arguments.get("new_special_tokens") or [], arguments.get("rope_scaling")
    if isinstance(tokens, list) and all(isinstance(token, str) and not token.endswith(".txt") for token in tokens):
        facts.added_tokens = tokens
    else:
        message = f"{file.label}: new_special_tokens is {tokens!r:.80}, and was not added to the tokenizer"
        facts.findings.append(finding("arguments-lost", message))
    if isinstance(rope, dict):
        facts.text_changes["rope_scaling"] = rope
    elif rope:
        message = f"{file.label}: rope_scaling is {rope!r:.80}, with no factor, and was not carried over"
        facts.findings.append(finding("arguments-lost", message))
    if arguments.get("problem_type"):
        facts.text_changes["problem_type"] = arguments["problem_type"]
    if isinstance(revision := arguments.get("model_revision"), str) and revision != "master":  # ModelScope's main
        facts.base_revision = revision
    if method := arguments.get("quant_method"):
        bits = {f"load_in_{arguments.get('quant_bits')}bit": True} if method == "bnb" else {}
        own = {name: value for name, value in arguments.items() if name.startswith("bnb_4bit_")}
        facts.quantization = {"quant_method": "bitsandbytes" if method == "bnb" else method} | bits | own


FORMAT = TrainerFormat(
    harmless=(r"(additional_config|configuration|ckpt_state)\.json",),
    fields=("lorap_lr_ratio", "lorap_emb_lr", "lora_dtype"),
    read_run=read_run,
)
