"""Finds the layers that the config targets and the file has no weights for, as in one pipeline stage's save."""

import re
from collections.abc import Iterator, Sequence

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.locations.location import natural_order

from .binding import Binding
from .config import ends_with
from .keys import module_name, normal_key
from .names import Names

_ADAPTABLE = ("linear", "conv1d", "embedding", "conv")


def _family(name: str) -> str:
    """Return a name without its numbers, such as `layers.N.mlp.up_proj`."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "N", name)


def _missing(binding: Binding, names: Names) -> list[str]:
    """List what the config targets and the adapter lacks, by the names in training."""
    config = binding.adapter.config
    adapted = {name.rpartition(".")[0] for name in [*binding.loras, *binding.rows]} | binding.peft_modules.keys()
    modules = names.in_training()
    # Some trainers save the word and not the modules that it stood for: then a layer must have what others have.
    families = set(map(_family, adapted)) if config.get("target_modules") == "all-linear" else set()
    missing = []
    for trained_name, module in modules.items():
        if binding.layout.modules[module] not in _ADAPTABLE or module in adapted:
            continue
        is_like_others = _family(module) in families and f"{module}.weight" not in binding.saved
        if config.targets_module(trained_name) or is_like_others:
            missing.append(trained_name)
    missing += _missing_parameters(binding, modules, adapted)
    missing += _missing_pieces(binding, names, targets_all=bool(families))
    if config.get("trainable_token_indices") and not binding.rows:
        missing.append(binding.layout.input_embedding)
    return sorted(missing, key=natural_order)


def _missing_parameters(binding: Binding, modules: dict[str, str], adapted: set[str]) -> Iterator[str]:
    """Yield the targeted parameters without a LoRA, and the trained ones that were not saved."""
    config = binding.adapter.config
    trains_biases = config.method == "LORA" and config.get("bias") in ("all", "lora_only")
    trained_names = {module: trained_name for trained_name, module in modules.items()}
    for parameter, shape in binding.layout.shapes.items():
        module, _, leaf = parameter.rpartition(".")
        if module not in trained_names:
            continue
        trained_name = f"{trained_names[module]}.{leaf}"
        lacks_lora = len(shape) > 1 and config.targets_parameter(trained_name) and parameter not in binding.loras
        is_trained_bias = trains_biases and leaf == "bias" and module in adapted
        is_trained_whole = is_trained_bias or config.saves_whole(trained_names[module])
        if lacks_lora or (is_trained_whole and parameter not in binding.saved):
            yield trained_name


def _missing_pieces(binding: Binding, names: Names, targets_all: bool) -> Iterator[str]:
    """Yield each part of a fused parameter, such as one expert's matrix, that has no LoRA where its like have one."""
    present = {_family(name) for name, piece in names.pieces.items() if piece in binding.pieces}
    if not present:
        return
    for name, piece in names.pieces.items():
        lacks_lora = piece not in binding.pieces and _family(name) in present
        if lacks_lora and (targets_all or binding.adapter.config.targets_module(name)):
            yield name


def _is_of_the_model(key: str, names: Names) -> bool:
    module = module_name(key)
    return bool(names.module(module) or names.piece(module) or names.split(key))


def check_coverage(binding: Binding, names: Names, target_modules: Sequence[str]) -> None:
    """Fill in `binding.missing`, without the layers that the options leave out."""
    adapter = binding.adapter
    skipped = [normal_key(key) for key in adapter.left_out]
    binding.skips_layers = any(_is_of_the_model(key, names) for key in skipped)
    on_request = set(map(module_name, skipped)) | {split[0] for split in map(names.split, skipped) if split}
    for name in _missing(binding, names):
        is_skipped = name in on_request or name.rpartition(".")[0] in on_request
        if not is_skipped and (not target_modules or ends_with(name, target_modules)):
            binding.missing.append(name)
    if adapter.config.get("save_projection") is False and (binding.missing or adapter.left_out):
        raise MaterializeError(
            f"{adapter.files.label} cannot be merged in part: its projections are drawn anew, to fit all its layers",
            "merge all of it, or train with save_projection=True",
        )
