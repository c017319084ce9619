"""Writing the GGUF file, a tensor at a time."""

import json
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from transformers import AutoConfig

from peft_materialize.common.errors import CheckFailed, MaterializeError, library_errors, os_errors
from peft_materialize.common.files.disk import require_space
from peft_materialize.common.files.publish import new_file
from peft_materialize.common.files.text import parse_object, read_bytes
from peft_materialize.common.findings import Policy, finding
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.common.locations.side_files import CARD, holds_weights
from peft_materialize.common.progress import Progress
from peft_materialize.common.version import __version__
from peft_materialize.formats.architecture.quiet import quiet_transformers
from peft_materialize.formats.tensors.sources import InMemory, Source
from peft_materialize.merge.checks.hashes import changed_files, files_of_model, foreign_files, stray_settings
from peft_materialize.merge.compute.plan import output_dtype
from peft_materialize.merge.inputs.base import Base, open_base
from peft_materialize.merge.inputs.ties import BaseLayouts
from peft_materialize.merge.manifest import read_manifest
from peft_materialize.merge.outputs.model_card import EVALUATION, licence_of
from peft_materialize.merge.outputs.single_file import NAME_TAKEN
from peft_materialize.merge.planning.audits.results import stored_findings

from .architecture import CONVERTER_HINT, add_hyperparameters, architecture_of, as_language_model, head_size
from .k_quants import K_QUANTS, find_quantizer, least_size, quantize_file
from .vocabulary import add_vocabulary

Type = gguf.GGMLQuantizationType
_MARK = "materialize.version"
_PROVENANCE = ("schema", "key", "base_model", "base_commit", "adapter", "adapter_sha256", "delta_kept")


def export_gguf(
    folder: Path, target: Path, outtype: str | None, overwrite: bool, policy: Policy, progress: Progress
) -> str:
    """Export a model folder, and return the type written: by default the model's own."""
    with os_errors(target), quiet_transformers():
        if not folder.is_dir():
            raise MaterializeError(f"{folder}: no such folder", "pass a model folder")
        quantizer = find_quantizer(outtype) if outtype in K_QUANTS else None
        base = open_base(LocalFolder(folder))
        architecture = architecture_of(base.config, base.label)
        with library_errors(f"cannot read the config.json of {folder}", "check that file"):
            config = AutoConfig.from_pretrained(folder)
        tensors = _tensors(base, architecture, config)
        largest = max(tensors.values(), key=lambda source: source.numel)
        own = {"BF16": "bf16", "F16": "f16"}.get(output_dtype(largest, "auto"), "f32")
        outtype = outtype or own
        written = own if quantizer else outtype  # by us. llama-quantize starts from a file of floats
        writer = gguf.GGUFWriter(None, architecture)
        _add_provenance(writer, folder, written, policy, progress)
        extra = add_hyperparameters(writer, config, progress.on_warning)
        tensors = {name: InMemory(torch.from_numpy(values)) for name, values in extra.items()} | tensors
        add_vocabulary(writer, base, config.vocab_size)
        types = {name: _stored_type(source, written) for name, source in tensors.items()}
        sizes = {name: math.prod(gguf.quant_shape_to_byte_shape(tensors[name].shape, types[name])) for name in tensors}
        for name, source in tensors.items():
            writer.add_tensor_info(name, source.shape, numpy.dtype(numpy.float32), sizes[name], raw_dtype=types[name])
        second_file = least_size(outtype, sum(source.numel for source in tensors.values())) if quantizer else 0
        with new_file(target, lambda path: overwrite and _is_ours(path), NAME_TAKEN) as staged:
            require_space(target.parent, sum(sizes.values()) + second_file)
            progress.on_stage("writing", sum(sizes.values()))
            path = staged.with_name("floats.gguf") if quantizer else staged
            with closing(writer):
                writer.write_header_to_file(path)
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
            # The library would write the data through numpy, whose error for a full disk has no errno.
            with path.open("ab") as file:
                for name, source in tensors.items():
                    interleaved = architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k")
                    writer.write_padding(file, file.tell())
                    for data in _encoded(name, source, types[name], head_size(config) * interleaved):
                        progress.advance(file.write(data))
                writer.write_padding(file, file.tell())
            if quantizer:
                quantize_file(quantizer, path, staged, outtype, progress)
    return outtype


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith(b"GGUF") and _MARK.encode() in start


def _add_provenance(writer: Any, folder: Path, outtype: str, policy: Policy, progress: Progress) -> None:
    writer.add_string(_MARK, __version__)
    writer.add_name(folder.name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if outtype == "f32" else f"MOSTLY_{outtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if not (manifest := read_manifest(folder)):
        return
    changed = changed_files(folder, files_of_model(manifest), None, progress)
    if name := next(filter(holds_weights, changed), None):
        raise CheckFailed(
            f"{folder} differs from its manifest: {name} {changed[name]}", "merge it again, with --rehash"
        )
    findings = stored_findings(manifest)
    if edited := sorted({*changed, *stray_settings(foreign_files(folder, set(manifest.files)))}):
        message = f"{folder / edited[0]} was changed after the merge, so no provenance is recorded"
        findings.append(finding("folder-edited", message))
    progress.report(policy.enforce(findings))
    if edited:
        return
    for name, value in manifest.as_dict().items():
        if name in _PROVENANCE and value not in (None, ""):
            writer.add_string(f"materialize.{name}", str(value))
    if CARD in manifest.files and (folder / CARD).is_file():
        is_shipped = EVALUATION in manifest.files
        _add_card(writer, read_bytes(folder / CARD), read_bytes(folder / EVALUATION) if is_shipped else None)


def _add_card(writer: Any, card: bytes, evaluation: bytes | None) -> None:
    """Keep the card's licence, and for a shipped model also its base and its evidence."""
    for name, value in licence_of(card).items():
        writer.add_string(f"general.{name.replace('_', '.')}", str(value))
    if evaluation is None:
        return
    evidence = parse_object(evaluation, EVALUATION)
    base, checkpoint = evidence["base"], evidence["checkpoint"]
    writer.add_base_model_count(1)
    writer.add_base_model_name(0, base["name"])
    if base["hub_id"]:
        writer.add_base_model_repo_url(0, f"https://huggingface.co/{base['hub_id']}")
    writer.add_description(
        f"{checkpoint['name']} (step {checkpoint['step']}) of a fine-tune of {base['name']}. "
        "The scores in materialize.evaluation are those of the folder that this file was exported from."
    )
    writer.add_string("materialize.evaluation", json.dumps(evidence))


def _tensors(base: Base, architecture: str, config: Any) -> dict[str, Source]:
    """By GGUF name. Each of the model's parameters must be there, and nothing else."""
    layout = BaseLayouts(base, trust_remote_code=False).of(as_language_model(base.config))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    if unknown := [name for name in base.tensors if name not in layout.placements and not name.endswith("inv_freq")]:
        raise MaterializeError(
            f"{base.label}: {unknown[0]} has no place in a GGUF {architecture} model", CONVERTER_HINT
        )
    tensors = {}
    for parameter, shape in layout.shapes.items():
        group = layout.tied_with(parameter)
        stored = [base.tensors[name] for tied in group for name in layout.stored_as.get(tied, [])]
        if not stored and parameter == f"{layout.output_embedding}.weight":
            raise MaterializeError(
                f"{base.label} is a backbone with no {parameter}, and its config does not tie that to the embedding",
                "export the model that has the head",
            )
        if not stored or stored[0].shape != shape:
            raise MaterializeError(f"{base.label}: {parameter} is missing, or does not fit config.json", "check it")
        if parameter.endswith(".bias") and architecture == "qwen3":
            raise MaterializeError(f"{base.label}: llama.cpp's qwen3 has no place for {parameter}", CONVERTER_HINT)
        if parameter == group[0]:  # llama.cpp uses the embedding as the head if there is no other
            tensors[names.get_name(parameter, try_suffixes=(".weight", ".bias"))] = stored[0]
    return tensors


def _stored_type(source: Source, outtype: str) -> Any:
    """llama.cpp wants vectors in f32, and quantizes only rows of whole blocks."""
    if len(source.shape) == 1:
        return Type.F32
    return Type.F16 if outtype == "q8_0" and source.shape[-1] % 32 else Type[outtype.upper()]


def _encoded(name: str, source: Source, kind: Any, head: int) -> Iterator[memoryview]:
    """With `head`, the two halves of each head's rows are interleaved, as llama.cpp's rotary embedding pairs them."""
    width = source.numel // source.shape[0]
    step = (head or 1) * max(1, (1 << 21) // (width * (head or 1))) * width
    for start in range(0, source.numel, step):
        rows = source.read(start, min(start + step, source.numel)).float().view(-1, width)
        if head:
            rows = rows.view(-1, 2, head // 2, width).transpose(1, 2).reshape(-1, width)
        limit = {Type.F16: 65504.0, Type.Q8_0: 65504.0 * 127}.get(kind, torch.finfo(torch.float32).max)
        if not rows.abs().max() <= limit:
            raise MaterializeError(f"overflow: {name} is not finite in {kind.name}", "use --outtype bf16 or f32")
        yield gguf.quantize(rows.numpy(), kind).reshape(-1).view(numpy.uint8).data
