"""A merge's folder without its weights. vLLM reads the config and the tokenizer there, before any loader runs."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.formats.architecture import configs
from peft_materialize.formats.tensors.sources import Source, same_values
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.base import CONFIG


def write_side_files(files: Mapping[str, InputFile | bytes], folder: Path) -> None:
    """Write the files into `folder`. They are copies and not links, since a trainer deletes its old checkpoints."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as copy:
            copy.writelines([file] if isinstance(file, bytes) else file.chunks())


def files_for_vllm(plan: Plan) -> dict[str, InputFile | bytes]:
    """Return the merge's side files, with a config that states what vLLM would otherwise read from the shards."""
    # Tensors that share a seed are known to be tied.
    sources = {name: tensor.source for name, tensor in plan.tensors.items() if not tensor.seed}
    config = untied_if_apart(plan.side_files[CONFIG], sources)
    return {**plan.side_files, CONFIG: _with_gptq_layers_listed(config, plan.tensors)}


def _with_gptq_layers_listed(file: InputFile | bytes, tensors: Iterable[str]) -> InputFile | bytes:
    """List a GPTQ model's quantized layers in its config. Otherwise vLLM takes its float layers for quantized too."""
    config = side_object({CONFIG: file}, CONFIG)
    settings = config.get("quantization_config") or {}
    if settings.get("quant_method") != "gptq" or settings.get("modules_in_block_to_quantize"):
        return file
    layers = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    return json_bytes(config | {"quantization_config": settings | {"modules_in_block_to_quantize": layers}})


def untied_if_apart(file: InputFile | bytes, tensors: Mapping[str, Source]) -> InputFile | bytes:
    """Untie the config's embeddings if the head is stored with values of its own.

    On a folder with weights, vLLM does that by itself, whatever the config says.
    """
    config = side_object({CONFIG: file}, CONFIG)
    heads = [source for name, source in tensors.items() if name.endswith("lm_head.weight")]
    if not heads or not config.get("tie_word_embeddings"):
        return file
    others = (source for name, source in tensors.items() if not name.endswith("lm_head.weight"))
    if any(same_values(heads[0], other) for other in others):
        return file
    return json_bytes(configs.untied(config))
