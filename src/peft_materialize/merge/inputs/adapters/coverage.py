"""Finding layers that the config targets and the file has no weights for, as in one pipeline stage's save."""

import re
from collections.abc import Sequence

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.locations.location import natural_order

from .binding import Binding
from .config import ends_with
from .keys import module_name, normal_key
from .names import Names

_ADAPTABLE = ("linear", "conv1d", "embedding", "conv")


def _family(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "N", name)


def _missing(binding: Binding, names: Names) -> list[str]:
    config, layout = binding.adapter.config, binding.layout
    adapted = {name.rpartition(".")[0] for name in [*binding.loras, *binding.rows]} | binding.peft_modules.keys()
    modules = names.in_training()
    # Some trainers save the word and not the modules that it stood for: then a layer must have what others have.
    families = {_family(now) for now in adapted} if config.get("target_modules") == "all-linear" else set()
    missing = [
        then
        for then, now in modules.items()
        if layout.modules[now] in _ADAPTABLE
        and now not in adapted
        and (config.targets_module(then) or (_family(now) in families and f"{now}.weight" not in binding.saved))
    ]
    trains_biases = config.method == "LORA" and config.get("bias") in ("all", "lora_only")
    then_by_now = {now: then for then, now in modules.items()}
    for parameter, shape in layout.shapes.items():
        now, _, leaf = parameter.rpartition(".")
        if now in then_by_now:
            then = f"{then_by_now[now]}.{leaf}"
            lacks_lora = len(shape) > 1 and config.targets_parameter(then) and parameter not in binding.loras
            lacks_bias = trains_biases and leaf == "bias" and now in adapted
            if lacks_lora or ((lacks_bias or config.saves_whole(then_by_now[now])) and parameter not in binding.saved):
                missing.append(then)
    if absent := [name for name, piece in names.pieces.items() if piece not in binding.pieces]:
        present = {_family(name) for name, piece in names.pieces.items() if piece in binding.pieces}
        missing += [name for name in absent if _family(name) in present and (families or config.targets_module(name))]
    if config.get("trainable_token_indices") and not binding.rows:
        missing.append(layout.input_embedding)
    return sorted(missing, key=natural_order)


def _is_of_the_model(key: str, names: Names) -> bool:
    module = module_name(key)
    return bool(names.module(module) or names.piece(module) or names.split(key))


def check_coverage(binding: Binding, names: Names, target_modules: Sequence[str]) -> None:
    adapter = binding.adapter
    skipped = [normal_key(key) for key in adapter.left_out]
    binding.skips_layers = any(_is_of_the_model(key, names) for key in skipped)
    on_request = {name for key in skipped for name in (module_name(key), (names.split(key) or "-")[0])}
    binding.missing = [
        name
        for name in _missing(binding, names)
        if not {name, name.rpartition(".")[0]} & on_request and (not target_modules or ends_with(name, target_modules))
    ]
    if adapter.config.get("save_projection") is False and (binding.missing or adapter.left_out):
        raise MaterializeError(
            f"{adapter.files.label} cannot be merged in part: its projections are drawn anew, to fit all its layers",
            "merge all of it, or train with save_projection=True",
        )
