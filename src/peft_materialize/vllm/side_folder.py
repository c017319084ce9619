"""A merge's folder without its weights. vLLM reads the config and the tokenizer there, before any loader runs."""

from collections.abc import Mapping
from pathlib import Path

from ..architecture import configs
from ..checkpoints.base import CONFIG
from ..plan.plan import Plan
from ..sources.side_files import side_object
from ..storage.digests import InputFile
from ..storage.text import json_bytes
from ..tensors.sources import Source, same_values


def write_side_files(files: Mapping[str, InputFile | bytes], folder: Path) -> None:
    """Copies and not links, since a trainer deletes its old checkpoints."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as copy:
            copy.writelines([file] if isinstance(file, bytes) else file.chunks())


def config_for_vllm(plan: Plan) -> InputFile | bytes:
    """Tensors that share a seed are known to be tied."""
    sources = {name: tensor.source for name, tensor in plan.tensors.items() if not tensor.seed}
    return untied_if_apart(plan.side_files[CONFIG], sources)


def untied_if_apart(file: InputFile | bytes, tensors: Mapping[str, Source]) -> InputFile | bytes:
    """vLLM unties a head that is stored with values of its own, whatever the config says. Here it sees no weights."""
    config = side_object({CONFIG: file}, CONFIG)
    heads = [source for name, source in tensors.items() if name.endswith("lm_head.weight")]
    if not heads or not config.get("tie_word_embeddings"):
        return file
    others = (source for name, source in tensors.items() if not name.endswith("lm_head.weight"))
    return file if any(same_values(heads[0], other) for other in others) else json_bytes(configs.untied(config))
