"""Reads an adapter's config and tensors into PEFT's terms, before any base is looked at."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.options.recipe import MergeOptions
from peft_materialize.formats.quantization.bitsandbytes import is_bitsandbytes_state
from peft_materialize.formats.quantization.formats import dequantized
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.formats.tensors.sources import Source, Tensors, same_values
from peft_materialize.merge.inputs.named_adapters import is_policy_name
from peft_materialize.merge.inputs.roles import ADAPTER_CONFIG
from peft_materialize.merge.inputs.trainers import DIALECTS

from .config import AdapterConfig, ends_with
from .extra_weights import read_extra_weights
from .files import AdapterFiles
from .keys import LORA_KEY, adapter_names, module_name, normal_key
from .methods import check_method

if TYPE_CHECKING:
    import torch


class Finite(Source):
    """A tensor that refuses NaN and infinity as it is read, which saves a pass over the adapter."""

    def __init__(self, key: str, source: Source, label: str) -> None:
        super().__init__(source.shape, source.dtype)
        self._key = key
        self._source = source
        self._label = label

    @property
    def origin(self) -> object:
        return self._source.origin

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = self._source.read(start, stop)
        if self.dtype in FLOATS and values.numel() and not all(end.isfinite() for end in values.aminmax()):
            kind = "NaN" if values.isnan().any() else "infinity"
            raise MaterializeError(
                f"{self._label}: {self._key} holds {kind}", "the training diverged: use an earlier checkpoint"
            )
        return values

    def floats(self, start: int, stop: int) -> Any:
        import numpy

        values = self._source.floats(start, stop)
        if numpy.isfinite(values).all():
            return values
        return super().floats(start, stop)  # this goes through `read`, which names the fault


@dataclass
class Adapter:
    """An adapter's tensors, by their normal keys: see `keys.normal_key`."""

    files: AdapterFiles
    config: AdapterConfig
    tensors: dict[str, Source] = field(default_factory=dict)
    saved_as: dict[str, str] = field(default_factory=dict)  # normal key -> the key in the file
    new_rows: dict[str, Source] = field(default_factory=dict)  # from new_embeddings.safetensors
    # The rest hold keys as the files spell them, apart from `idle`.
    left_out: list[str] = field(default_factory=list)  # skipped on request
    unpacked: set[str] = field(default_factory=set)  # of weights that were saved quantized
    beside: set[str] = field(default_factory=set)  # from the files of extra weights
    idle: list[str] = field(default_factory=list)  # match nothing in the model, and provably change nothing

    def spelled(self, key: str) -> str:
        """Return a normal key as the file spells it."""
        return self.saved_as.get(key, key)


def read_config(files: AdapterFiles) -> AdapterConfig:
    """Return the adapter's config in PEFT's terms. That of a bare weights file is empty."""
    if files.config is None:
        return AdapterConfig({}, files.label)
    values = files.config.read_object()
    for dialect in DIALECTS:
        if dialect.detect(values, {}):
            values = dialect.translate_config(values, files.config.label)
    return AdapterConfig(values, files.config.label)


def read_adapter(files: AdapterFiles, options: MergeOptions, with_extra_weights: bool = True) -> Adapter:
    """Read the headers of an adapter's files, and leave out the tensors that the options skip."""
    stored = _of_one_adapter(files.read(), files.adapter_name)
    adapter = Adapter(files, _complete_config(files, options.lora_alpha))
    if not stored:
        raise MaterializeError(
            f"{files.weights.label} is empty: it holds no tensors",
            "save it again; under FSDP or DeepSpeed, gather the weights first",
        )
    if any(map(is_bitsandbytes_state, stored)):  # PEFT saves a targeted head's own weight, as the model holds it
        packed = stored
        stored = dequantized(packed, None, {}, files.weights.label)
        adapter.unpacked = {key for key in stored if stored[key] is not packed[key]}
    names = adapter_names(stored)
    _add_tensors(adapter, stored, files.weights.label, names, options)
    if with_extra_weights:
        for file in files.extra_weights.values():
            extra = {key: source for key, source in read_extra_weights(file).items() if not is_bitsandbytes_state(key)}
            adapter.beside |= extra.keys() - stored.keys()
            _add_tensors(adapter, extra, file.label, names, options)
    rows = files.new_embeddings
    if rows:
        adapter.new_rows = {key: Finite(key, source, rows.label) for key, source in read_tensors(rows).items()}
    _check_selection(adapter, options)
    _translate_dialect(adapter)
    return adapter


def _complete_config(files: AdapterFiles, lora_alpha: float | None) -> AdapterConfig:
    """Return the config of an adapter that can be merged, with --lora-alpha where it states no alpha."""
    config = read_config(files)
    check_method(config)
    if config.method != "LORA" or config.get("lora_alpha"):
        return config
    if lora_alpha is not None:
        return AdapterConfig(config.values | {"lora_alpha": lora_alpha}, config.label)
    if files.config is None:
        message = f"{files.label} has no {ADAPTER_CONFIG} to give its alpha"
    elif config.get("lora_alpha") == 0:
        message = f"{config.label}: lora_alpha is 0, so nothing would be merged"
    else:
        message = f"{config.label}: lora_alpha is missing"
    raise MaterializeError(message, "pass --lora-alpha with the alpha used in training")


def _of_one_adapter(stored: Tensors, chosen: str | None) -> Tensors:
    """Drop the other adapters from a trainer's whole state, which has the reference adapter too."""
    names = adapter_names(stored)
    policies = [chosen] if chosen in names else list(filter(is_policy_name, names))
    if len(names) < 2 or len(policies) != 1:
        return stored
    other_names = "|".join(map(re.escape, names - {*policies}))
    of_others = re.compile(rf"\.(lora_\w+|modules_to_save)\.({other_names})(\.|$)")
    return {key: source for key, source in stored.items() if not of_others.search(key)}


def _add_tensors(adapter: Adapter, stored: Tensors, label: str, names: set[str], options: MergeOptions) -> None:
    """Add one file's tensors under their normal keys. `names` are those that PEFT gave to the adapter."""
    for key, source in stored.items():
        name = normal_key(key, names)
        if _is_left_out(key, name, options):
            adapter.left_out.append(key)
            continue
        _refuse_empty(key, source, label, adapter.config)
        tensor = Finite(key, source, label)
        if name in adapter.tensors and not same_values(adapter.tensors[name], tensor):
            raise MaterializeError(
                f"{label}: {adapter.saved_as[name]} and {key} are two values for one tensor",
                "keep one adapter in the file, or skip one of them with --ignore-keys",
            )
        adapter.tensors[name] = tensor
        adapter.saved_as[name] = key


def _translate_dialect(adapter: Adapter) -> None:
    """Bring a trainer's own form of tensors into PEFT's, and fill in the fields that the tensors imply."""
    config_file = adapter.files.config
    stored_config = config_file.read_object() if config_file else {}
    implied = {} if config_file else _implied_by_keys(adapter.tensors)
    for dialect in DIALECTS:
        if dialect.detect(stored_config, adapter.tensors):
            adapter.tensors = dialect.translate_tensors(adapter.tensors)
            implied |= dialect.implied_config
    adapter.config = AdapterConfig(adapter.config.values | implied, adapter.config.label)


def _is_left_out(key: str, name: str, options: MergeOptions) -> bool:
    if any(re.search(pattern, key) for pattern in options.ignore_keys):
        return True
    return bool(options.target_modules) and not ends_with(module_name(name), options.target_modules)


def _refuse_empty(key: str, source: Source, label: str, config: AdapterConfig) -> None:
    if source.numel == 0 and not (config.method == "ADALORA" and len(source.shape) == 2):  # it can cut a rank to zero
        raise MaterializeError(
            f"{label}: {key} has size 0, as DeepSpeed ZeRO-3 leaves tensors that were not gathered",
            "keep DeepSpeed's global_stepN folder beside it, or gather them with the run's zero_to_fp32.py",
        )


def _check_selection(adapter: Adapter, options: MergeOptions) -> None:
    """Refuse options that leave nothing of the adapter, or that name a module which a lone adapter lacks."""
    label = adapter.files.label
    if options.target_modules and len(options.scale) == 1:
        modules = {module_name(key) for key in adapter.tensors}
        for wanted in options.target_modules:
            if not any(ends_with(module, [wanted]) for module in modules):
                keys = [*adapter.tensors, *map(normal_key, adapter.left_out)]
                present = sorted({module_name(key).rpartition(".")[2] for key in keys})
                raise MaterializeError(
                    f"--target-modules: {label} has nothing for {wanted}", f"choose from {', '.join(present)}"
                )
    if not adapter.tensors:
        raise MaterializeError(
            f"every tensor of {label} was left out", "narrow --ignore-keys, or widen --target-modules"
        )


def _implied_by_keys(tensors: Tensors) -> dict[str, Any]:
    """Return the fields of a config that a bare file's keys show."""
    parts = {match["part"] for match in map(LORA_KEY.fullmatch, tensors) if match}
    saved_whole = {key.partition(".modules_to_save.")[0] for key in tensors if ".modules_to_save." in key}
    return {
        "use_dora": "lora_magnitude_vector" in parts,
        "lora_bias": "lora_B.bias" in parts,
        "modules_to_save": sorted(saved_whole),
    }
