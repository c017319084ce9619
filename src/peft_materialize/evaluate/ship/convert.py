"""Running a user's converter, such as a quantizer, and checking that it wrote a whole model."""

import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from peft_materialize.common.errors import CheckFailed, MaterializeError, os_errors
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.disk import is_plain_name
from peft_materialize.common.files.text import INDEX_LIMIT, read_object
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import holds_weights, is_card_or_licence
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.evaluators.command import start
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.merge.inputs.model_files import is_loaded_by_name

_CONFIG = "config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_QUANTIZERS_SETTINGS = ("quantize_config.json", "quantization_config.json", "quant_config.json")
_LINES_SHOWN = 8
_HINT = "have the --convert command save a whole model into {output}, as save_pretrained does"


def run_converter(command: Sequence[str], model: Path, output: Path, log_path: Path, progress: Progress) -> Path:
    """Run the command, and return the folder that it wrote the model to."""
    output.mkdir()
    progress.on_note(f"converting; the command's output is in {log_path}")
    with log_path.open("wb") as log, os_errors(command[0]):
        # {output} is filled in as an evaluation's {results} is, so that a path stays one word inside sh -c too.
        words = [word.replace("{output}", "{results}") for word in command]
        values = {"model": str(model), "output": str(output), "results": str(output)}
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
        with start(words, values, {}, **options) as tree:
            code = tree.wait(progress)
    if code:
        lines = log_path.read_text(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
        message = "\n  ".join([f"the --convert command exited with {code}", *(line[-300:] for line in lines)])
        raise CheckFailed(message, f"see {log_path}")
    inside = list(output.iterdir()) if output.is_dir() else []
    # Some tools, such as cp -r and AutoRound, make a folder of their own inside one that exists.
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else output


def model_files(folder: Path, merged: Path, merged_names: Iterable[str]) -> list[str]:
    """Return the names of the converted model's files. Logs and recipes, which may hold local paths, stay behind.

    The merge's tokenizer, template, code and licence are copied in where the converter left them out.
    """
    try:
        read_object(folder / _CONFIG)
        weights = _weight_files(folder)
        _tensor_names(folder, weights)
    except FileNotFoundError as error:
        raise CheckFailed(f"the --convert command wrote no {Path(error.filename).name}", _HINT) from None
    except MaterializeError as error:
        raise CheckFailed(f"the --convert command wrote no loadable model: {error.message}", _HINT) from None
    carried = [name for name in merged_names if "/" in name or not holds_weights(name)]
    for name in carried:
        if not (folder / name).exists() or is_card_or_licence(name):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).unlink(missing_ok=True)
            shutil.copyfile(merged / name, folder / name)
    own = [path.name for path in folder.iterdir() if is_loaded_by_name(path.name) or path.name in _QUANTIZERS_SETTINGS]
    return sorted({*weights, *carried, *own})


def _weight_files(folder: Path) -> list[str]:
    """Return the files that transformers would load the weights from, with their index."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            shards = sorted(set(map(str, _weight_map(index).values())))
            if not shards or not all(map(is_plain_name, shards)):
                raise MaterializeError(f"{index.name} lists no shards of its own folder")
            return [index.name, *shards]
    raise MaterializeError(f"it has no {_WEIGHTS[0]}, and no index of shards")


def _weight_map(index: Path) -> Mapping[str, object]:
    weight_map = LocalFile(index).read_object(INDEX_LIMIT).get("weight_map")
    return weight_map if isinstance(weight_map, dict) else {}


def _tensor_names(folder: Path, weight_files: Sequence[str]) -> set[str]:
    """Read each shard's header, which fails if the shard is cut short, and return the names of all tensors."""
    names: set[str] = set()
    listed: set[str] = set()
    for name in weight_files:
        if name.endswith(".json"):
            listed.update(_weight_map(folder / name))
        else:
            names.update(read_tensors(LocalFile(folder / name)))
    if listed - names:
        raise MaterializeError(f"its index lists {min(listed - names)}, which no shard has")
    return names


def _module_of(tensor: str) -> str:
    """Return the module that a tensor belongs to, as `3.self_attn.q_proj` or `embed_tokens`.

    A quantizer renames `weight` and adds scales, a saver may change the prefix, and experts are fused or split.
    """
    module = tensor.rpartition(".")[0]
    match = re.search(r"(?<=\.)\d+\..*", module)
    if not match:
        return module.rpartition(".")[2]
    return re.sub(r"\.(mlp|block_sparse_moe|feed_forward)\.(experts|gate|router)\b.*", ".experts", match[0])


def missing_weights(folder: Path, merged: Path) -> list[Finding]:
    """Return a finding if the converted model lacks a module of the merged one. A loader would fill it with noise."""
    config = read_object(folder / _CONFIG)
    theirs = _tensor_names(folder, _weight_files(folder))
    ours = _tensor_names(merged, _weight_files(merged))
    modules = {_module_of(name) for name in theirs}
    layers = (config.get("text_config") or config).get("num_hidden_layers")
    missing = []
    for name in sorted(ours):
        module = _module_of(name)
        layer = module.partition(".")[0]
        # transformers saves no tied head, no rotary table, and no layer for multi-token prediction.
        is_extra_layer = "mtp" in name or (layer.isdecimal() and type(layers) is int and int(layer) >= layers)
        is_tied = module == "lm_head" and config.get("tie_word_embeddings", True)
        if module not in modules and not (is_extra_layer or is_tied or "rotary" in name):
            missing.append(name)
    if not missing:
        return []
    message = f"the --convert command left out {len(missing)} of {len(ours)} tensors, such as {missing[0]}"
    return [finding("conversion-incomplete", message)]
