"""Loading a whole model with transformers."""

from typing import Any

import torch

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.memory import total_memory
from peft_materialize.common.options.recipe import HowToRun
from peft_materialize.common.units import format_size
from peft_materialize.formats.architecture.configs import with_vocabulary_of
from peft_materialize.formats.architecture.introspect import model_class
from peft_materialize.formats.tensors.sources import Stored

from .base import Base

_USE_STREAM = "use --engine stream, which needs almost no memory, or allow more with --max-memory"


def load_model(base: Base, config: dict[str, Any], how: HowToRun) -> Any:
    """The base in fp32, as the class that `config` names. Its vocabulary is still the base's own."""
    remote = base.remote_code(how.trust_remote_code)
    with library_errors(f"transformers cannot load {base.label}", "check the base"):
        if not (found := model_class(with_vocabulary_of(config, base.config), None, remote)):
            raise MaterializeError(
                f"transformers does not know the model type {config.get('model_type')!r} of {base.label}",
                "add --trust-remote-code if the base brings its own code, or upgrade transformers",
            )
        options = {"config": found[1], "dtype": torch.float32, "ignore_mismatched_sizes": True}
        options["use_kernels"] = False  # they are code from the Hub
        options["device_map"] = _device_map(base, *found, how)
        on_disk = all(isinstance(s, Stored) and isinstance(s.file, LocalFile) for s in base.tensors.values())
        # Given a folder that also holds an adapter, transformers would load that too.
        if on_disk and base.is_as_stored and "adapter_config.json" not in base.location.names():
            model = found[0].from_pretrained(base.location.path, **options)
        else:
            # The model adopts these and PEFT changes them in place, so none may be memory that a source keeps.
            state = {name: s.load() if isinstance(s, Stored) else s.load().clone() for name, s in base.tensors.items()}
            model = found[0].from_pretrained(None, state_dict=state, **options)
    if "disk" in getattr(model, "hf_device_map", {}).values():
        raise _would_use_disk(base)
    if hasattr(model, "hf_device_map"):
        # Merging needs no forward pass, and PEFT dispatches a model again when it sees a map.
        from accelerate.hooks import remove_hook_from_module

        remove_hook_from_module(model, recurse=True)
        del model.hf_device_map
    return model.eval()


def _would_use_disk(base: Base) -> MaterializeError:
    size = format_size(4 * sum(source.numel for source in base.tensors.values()))
    return MaterializeError(
        f"{base.label} takes {size} in fp32, and does not fit in memory without disk offload, "
        "under which PEFT can overwrite the base's own files",
        _USE_STREAM,
    )


def _device_map(base: Base, model_type: Any, config: Any, how: HowToRun) -> Any:
    """Worked out before loading, so that a map that holds "disk" is never acted on."""
    wanted = how.device_map or ("auto" if how.max_memory else None)
    if wanted == "disk" or (
        wanted in (None, "cpu") and 4 * sum(source.numel for source in base.tensors.values()) > _cpu_limit(how)
    ):
        raise _would_use_disk(base)
    if wanted is None or wanted not in ("auto", "balanced", "balanced_low_0", "sequential"):
        return int(wanted) if wanted and wanted.isdigit() else wanted
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    with torch.device("meta"):
        empty = model_type._from_config(config.__class__.from_dict(config.to_dict()), dtype=torch.float32)
    limits = {device: size for device, size in (how.max_memory or {}).items() if device != "disk"} or None
    if absent := [
        device for device in limits or () if isinstance(device, int) and device >= torch.accelerator.device_count()
    ]:
        raise MaterializeError(f"--max-memory names GPU {absent[0]}, which this machine does not have", "leave it out")
    whole = list(empty._no_split_modules or [])
    if wanted != "sequential":
        limits = get_balanced_memory(empty, limits, whole, low_zero=wanted == "balanced_low_0")
    found = dict(infer_auto_device_map(empty, limits, whole))
    if "disk" in found.values():
        raise _would_use_disk(base)
    return found


def _cpu_limit(how: HowToRun) -> int:
    return int((how.max_memory or {}).get("cpu") or total_memory())
