"""An adapter's config and tensors, in PEFT's terms, before any base is looked at."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.quantization.bitsandbytes import is_bitsandbytes_state
from peft_materialize.formats.quantization.formats import dequantized
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.formats.tensors.sources import Source, Tensors, same_values
from peft_materialize.merge.inputs.named_adapters import is_policy_name
from peft_materialize.merge.inputs.trainers import TRAINERS

from .config import AdapterConfig, ends_with
from .extra_weights import read_extra
from .files import CONFIG, NEW_EMBEDDINGS, AdapterFiles
from .keys import LORA_KEY, adapter_names, module_name, normal_key
from .methods import check_method

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class AdapterOptions:
    """The flags that say how an adapter is read."""

    lora_alpha: float | None = None
    lora_r: int | None = None
    target_modules: tuple[str, ...] = ()
    ignore_keys: tuple[str, ...] = ()
    allow_partial: bool = False
    is_alone: bool = True  # the merge has no other adapter


class Finite(Source):
    """Refuses NaN and infinity as they are read, which saves a pass over the adapter."""

    def __init__(self, key: str, source: Source, label: str) -> None:
        super().__init__(source.shape, source.dtype)
        self._key, self._source, self._label = key, source, label

    @property
    def origin(self) -> object:
        return self._source.origin

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = self._source.read(start, stop)
        if self.dtype in FLOATS and values.numel() and not all(end.isfinite() for end in values.aminmax()):
            raise MaterializeError(
                f"{self._label}: {self._key} holds {'NaN' if values.isnan().any() else 'infinity'}",
                "the training diverged: use an earlier checkpoint",
            )
        return values

    def floats(self, start: int, stop: int) -> Any:
        import numpy

        values = self._source.floats(start, stop)
        return values if numpy.isfinite(values).all() else super().floats(start, stop)


@dataclass
class Adapter:
    files: AdapterFiles
    config: AdapterConfig
    tensors: dict[str, Source] = field(default_factory=dict)  # by normal key
    saved_as: dict[str, str] = field(default_factory=dict)  # normal key -> the key in the file
    new_rows: dict[str, Source] = field(default_factory=dict)  # from new_embeddings.safetensors
    left_out: list[str] = field(default_factory=list)  # keys skipped on request
    unpacked: set[str] = field(default_factory=set)  # keys in the file of weights that were saved quantized
    idle: list[str] = field(default_factory=list)  # keys that match nothing, and provably change nothing
    beside: set[str] = field(default_factory=set)  # keys, as they are saved, from files of extra weights

    def spelled(self, key: str) -> str:
        return self.saved_as.get(key, key)


def read_config(files: AdapterFiles) -> AdapterConfig | None:
    if files.config is None:
        return None
    values, label = files.config.read_object(), files.config.label
    for trainer in TRAINERS:
        values = trainer.rewrite_config(values, label)
    return AdapterConfig(values, label)


def check_lora_flags(adapters: list[AdapterFiles], options: AdapterOptions) -> None:
    """The flags describe bare files. Where there is none, they must agree with the configs."""
    if (options.lora_alpha is None and options.lora_r is None) or any(files.config is None for files in adapters):
        return
    for config in filter(None, map(read_config, adapters)):
        for flag, given, name in (
            ("--lora-alpha", options.lora_alpha, "lora_alpha"),
            ("--lora-r", options.lora_r, "r"),
        ):
            if given is not None and config.get(name) and config.get(name) != given:
                raise MaterializeError(
                    f"{flag} is {given:g}, but {config.label} has {name} {config.get(name)}",
                    "drop the flag; use --scale to change the strength",
                )


def _settled_config(files: AdapterFiles, options: AdapterOptions) -> AdapterConfig:
    config = read_config(files) or AdapterConfig({"peft_type": "LORA", "r": options.lora_r}, files.label)
    check_method(config)
    if config.method != "LORA" or config.get("lora_alpha"):
        return config
    if options.lora_alpha is not None:
        return AdapterConfig(config.values | {"lora_alpha": options.lora_alpha}, config.label)
    state = "is 0, so nothing would be merged" if config.get("lora_alpha") == 0 else "is missing"
    raise MaterializeError(
        f"{config.label}: lora_alpha {state}" if files.config else f"{files.label} has no {CONFIG} to give its alpha",
        "pass --lora-alpha with the alpha used in training",
    )


def _of_one_adapter(stored: Tensors, chosen: str | None) -> Tensors:
    """A trainer's whole state has the reference adapter too."""
    names = adapter_names(stored)
    policies = [chosen] if chosen in names else list(filter(is_policy_name, names))
    if len(names) < 2 or len(policies) != 1:
        return stored
    others = re.compile(rf"\.(lora_\w+|modules_to_save)\.({'|'.join(map(re.escape, names - {*policies}))})(\.|$)")
    return {key: source for key, source in stored.items() if not others.search(key)}


def read_adapter(files: AdapterFiles, options: AdapterOptions, with_extras: bool = True) -> Adapter:
    """`with_extras` also reads the files of weights that were trained whole."""
    stored = _of_one_adapter(files.read(), files.inventory.adapter_name if files.inventory else None)
    adapter = Adapter(files, _settled_config(files, options))
    if not stored:
        raise MaterializeError(
            f"{files.weights.label} is empty: it holds no tensors",
            "save it again; under FSDP or DeepSpeed, gather the weights first",
        )
    if any(map(is_bitsandbytes_state, stored)):  # PEFT saves a targeted head's own weight, as the model holds it
        packed, stored = stored, dequantized(stored, None, {}, files.weights.label)
        adapter.unpacked = {key for key in stored if stored[key] is not packed[key]}
    names = adapter_names(stored)
    sources = [(key, source, files.weights.label) for key, source in stored.items()]
    for extra in files.trained_beside if with_extras else ():
        tensors = {key: source for key, source in read_extra(extra).items() if not is_bitsandbytes_state(key)}
        sources += [(key, source, extra.label) for key, source in tensors.items()]
        adapter.beside |= tensors.keys() - stored.keys()
    stored_config = files.config.read_object() if files.config else {}
    for key, source, label in sources:
        name = normal_key(key, names)
        if _is_left_out(key, name, options):
            adapter.left_out.append(key)
            continue
        tensor: Source = Finite(key, source, label)
        for trainer in TRAINERS:
            name, tensor = trainer.rewrite_key(name, tensor, stored_config)
        _check_size(key, source, label, adapter.config)
        if name in adapter.tensors and not same_values(adapter.tensors[name], tensor):
            raise MaterializeError(
                f"{label}: {adapter.saved_as[name]} and {key} are two values for one tensor",
                "keep one adapter in the file, or skip one of them with --ignore-keys",
            )
        adapter.tensors[name], adapter.saved_as[name] = tensor, key
    if rows := files.extras.get(NEW_EMBEDDINGS):
        adapter.new_rows = {key: Finite(key, source, rows.label) for key, source in read_tensors(rows).items()}
    _check_selection(adapter, options)
    for trainer in TRAINERS:
        adapter.tensors = trainer.rewrite_tensors(adapter.tensors, stored_config)
    implied = _implied_options(adapter.tensors) if files.config is None else {}
    for trainer in TRAINERS:
        implied |= trainer.implied_config(adapter.tensors, adapter.config.values)
    adapter.config = AdapterConfig(adapter.config.values | implied, adapter.config.label)
    return adapter


def _is_left_out(key: str, name: str, options: AdapterOptions) -> bool:
    if any(re.search(pattern, key) for pattern in options.ignore_keys):
        return True
    return bool(options.target_modules) and not ends_with(module_name(name), options.target_modules)


def _check_size(key: str, source: Source, label: str, config: AdapterConfig) -> None:
    pruned = config.method == "ADALORA" and len(source.shape) == 2  # it can cut a module's rank to zero
    if source.numel == 0 and not pruned:
        raise MaterializeError(
            f"{label}: {key} has size 0, as DeepSpeed ZeRO-3 leaves tensors that were not gathered",
            "keep DeepSpeed's global_stepN folder beside it, or gather them with the run's zero_to_fp32.py",
        )


def _check_selection(adapter: Adapter, options: AdapterOptions) -> None:
    modules = {module_name(key) for key in adapter.tensors}
    for wanted in options.target_modules if options.is_alone else ():
        if not any(ends_with(module, [wanted]) for module in modules):
            keys = [*adapter.tensors, *map(normal_key, adapter.left_out)]
            present = sorted({module_name(key).rpartition(".")[2] for key in keys})
            raise MaterializeError(
                f"--target-modules: {adapter.files.label} has nothing for {wanted}", f"choose from {', '.join(present)}"
            )
    if not modules:
        raise MaterializeError(
            f"every tensor of {adapter.files.label} was left out", "narrow --ignore-keys, or widen --target-modules"
        )


def _implied_options(tensors: dict[str, Source]) -> dict[str, Any]:
    parts = {match["part"] for key in tensors if (match := LORA_KEY.fullmatch(key))}
    copies = {normal.partition(".modules_to_save.")[0] for normal in tensors if ".modules_to_save." in normal}
    return {
        "use_dora": "lora_magnitude_vector" in parts,
        "lora_bias": "lora_B.bias" in parts,
        "modules_to_save": sorted(copies),
    }
