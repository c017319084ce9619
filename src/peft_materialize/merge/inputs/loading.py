"""Loading a whole model with transformers, on one device or spread over several."""

import functools
from typing import Any

import torch

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.memory import available_memory, total_memory
from peft_materialize.common.options.recipe import HowToRun
from peft_materialize.common.units import format_size
from peft_materialize.formats.architecture.configs import with_vocabulary_of
from peft_materialize.formats.architecture.introspect import model_class
from peft_materialize.formats.tensors.sources import Source, Stored

from .base import Base

_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def load_model(base: Base, config: dict[str, Any], how: HowToRun) -> Any:
    """Load the base in fp32, as the class that `config` names. Its vocabulary is still the base's own.

    Each weight lies on the device that the device map gives it. Call `connect_devices` before a forward pass.
    """
    remote_code = base.remote_code(how.trust_remote_code)
    with library_errors(f"transformers cannot load {base.label}", "check the base"):
        found = model_class(with_vocabulary_of(config, base.config), None, remote_code)
        if not found:
            raise MaterializeError(
                f"transformers does not know the model type {config.get('model_type')!r} of {base.label}",
                base.hint_for_unknown_model,
            )
        model_type, model_config = found
        options = {
            "config": model_config,
            "dtype": torch.float32,
            "ignore_mismatched_sizes": True,
            "use_kernels": False,  # they are code from the Hub
            "device_map": _device_map(base, model_type, model_config, how),
        }
        if _can_load_from_folder(base):
            model = model_type.from_pretrained(base.location.path, **options)
        else:
            state = {name: _private_copy(source) for name, source in base.tensors.items()}
            model = model_type.from_pretrained(None, state_dict=state, **options)
    if hasattr(model, "hf_device_map"):
        if "disk" in model.hf_device_map.values():
            raise _would_use_disk(base)
        # accelerate's hooks keep the CPU's share on the meta device, where PEFT cannot merge into it. PEFT would
        # also dispatch the model again if it saw a map.
        from accelerate.hooks import remove_hook_from_module

        remove_hook_from_module(model, recurse=True)
        del model.hf_device_map
    return model.eval()


def connect_devices(model: torch.nn.Module) -> None:
    """Let a model that is spread over devices run: each part that lies on one device moves its inputs there.

    Call it after the adapter is attached, so that PEFT's layers are covered too.
    """
    if len(_devices_of(model)) > 1:
        _move_inputs_of_parts(model)


def _move_inputs_of_parts(module: torch.nn.Module) -> None:
    devices = _devices_of(module)
    if len(devices) == 1:
        module.register_forward_pre_hook(functools.partial(_move_inputs, devices.pop()), with_kwargs=True)
    # Also below a part on one device, since a container such as a ModuleList is never called itself.
    for child in module.children():
        _move_inputs_of_parts(child)


def _move_inputs(device: torch.device, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    from accelerate.utils import send_to_device

    return send_to_device((args, kwargs), device)


def _devices_of(module: torch.nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in (*module.parameters(), *module.buffers())}


def _can_load_from_folder(base: Base) -> bool:
    """Return whether transformers, given the base's folder, would load the base's tensors and nothing else."""
    is_on_disk = all(
        isinstance(source, Stored) and isinstance(source.file, LocalFile) for source in base.tensors.values()
    )
    return is_on_disk and base.is_as_stored and "adapter_config.json" not in base.location.names()


def _private_copy(source: Source) -> torch.Tensor:
    """Load a tensor into memory that no source keeps. The model adopts it, and PEFT changes it in place."""
    if isinstance(source, Stored):
        return source.load()
    return source.load().clone()


def _device_map(base: Base, model_type: Any, config: Any, how: HowToRun) -> Any:
    """Return the `device_map` to load with. It is worked out first, so that one with "disk" is never acted on."""
    wanted = how.device_map
    if wanted is None and how.max_memory:
        wanted = "auto"
    if wanted in _AUTOMATIC_MAPS:
        device_map = _infer_device_map(model_type, config, str(wanted), how)
        if "disk" in device_map.values():
            raise _would_use_disk(base)
        return device_map
    cpu_limit = int((how.max_memory or {}).get("cpu") or total_memory())
    if wanted == "disk" or (wanted in (None, "cpu") and _fp32_size(base) > cpu_limit):
        raise _would_use_disk(base)
    if wanted and wanted.isdigit():
        return int(wanted)
    return wanted


def _infer_device_map(model_type: Any, config: Any, strategy: str, how: HowToRun) -> dict[str, Any]:
    from accelerate.utils import get_balanced_memory, get_max_memory, infer_auto_device_map

    limits = {device: size for device, size in (how.max_memory or {}).items() if device != "disk"}
    for device in limits:
        if isinstance(device, int) and device >= torch.accelerator.device_count():
            raise MaterializeError(f"--max-memory names GPU {device}, which this machine does not have", "leave it out")
    if not limits:
        limits = get_max_memory() | {"cpu": available_memory()}  # accelerate does not see a cgroup's limit
    with torch.device("meta"):
        empty = model_type._from_config(config.__class__.from_dict(config.to_dict()), dtype=torch.float32)
    unsplittable = list(empty._no_split_modules or [])
    if strategy != "sequential":
        limits = get_balanced_memory(empty, limits, unsplittable, low_zero=strategy == "balanced_low_0")
    return dict(infer_auto_device_map(empty, limits, unsplittable))


def _fp32_size(base: Base) -> int:
    return 4 * sum(source.numel for source in base.tensors.values())


def _would_use_disk(base: Base) -> MaterializeError:
    return MaterializeError(
        f"{base.label} takes {format_size(_fp32_size(base))} in fp32, and does not fit in memory without disk "
        "offload, under which PEFT can overwrite the base's own files",
        "use --engine stream, which needs almost no memory, or allow more with --max-memory",
    )
