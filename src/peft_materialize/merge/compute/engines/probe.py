"""Checking that PEFT's merge of a layer computes what the live layer did."""

from collections.abc import Callable
from typing import Any

import torch

from peft_materialize.common.errors import MaterializeError
from peft_materialize.merge.inputs.adapters.binding import Binding

UNMERGED = "evaluate it unmerged, with PeftModel.from_pretrained"


def probe_layers(model: Any, binding: Binding) -> Callable[[], None]:
    """Run each adapted layer now, and return a check that the merged layer gives the same.

    Some methods merge without complaint into something else, with some options or on some kinds of layer.
    """
    generator = torch.Generator().manual_seed(0)
    probes = []
    for name in binding.peft_modules:
        layer, kind = model.get_submodule(name), binding.layout.modules[name]
        if kind in ("linear", "conv1d", "embedding") and hasattr(layer, "get_base_layer"):
            shape = binding.layout.shapes[f"{name}.weight"]
            x = torch.randn(1, 8, shape[kind == "linear"], generator=generator)
            x = torch.randint(shape[0], (1, 8), generator=generator) if kind == "embedding" else x
            x = x.to(layer.get_base_layer().weight.device)
            probes.append((name, x, layer(x), layer.get_base_layer()(x)))

    def check() -> None:
        for name, x, live, plain in probes:
            error = (model.get_submodule(name)(x) - live).norm()
            if not error <= 0.01 * (live - plain).norm() + 1e-4 * live.norm():
                raise MaterializeError(
                    f"{binding.adapter.files.label}: PEFT's merge of {name} does not compute what the live "
                    f"{binding.adapter.config.method} layer does",
                    UNMERGED,
                )

    return check
