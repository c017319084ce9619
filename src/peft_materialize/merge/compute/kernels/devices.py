"""Opens the device that `--device` names."""

import importlib

import torch

from peft_materialize.common.errors import MaterializeError


def open_device(name: str) -> torch.device:
    """Return the device for a name such as "cuda:1", or raise if this machine lacks it."""
    kind, _, index = name.partition(":")
    hint = "use --device cpu, or a machine and a build of torch that have one"
    if kind == "npu":
        try:
            importlib.import_module("torch_npu")  # importing it registers the device
        except ImportError as error:
            raise MaterializeError("--device npu needs the torch_npu package, which is missing", hint) from error
    module = torch.get_device_module(kind)
    if not module.is_available() or int(index or 0) >= module.device_count():
        raise MaterializeError(f"--device {name}: torch finds no such device", hint)
    return torch.device(name)
