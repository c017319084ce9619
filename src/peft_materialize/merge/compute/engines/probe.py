"""Runs PEFT's merge, and checks that each merged layer computes what the live layer did.

With some options, or on some kinds of layer, PEFT's methods merge without complaint into something else.
"""

from typing import Any, NamedTuple

import torch

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.methods import UNMERGED_HINT

# The hint for an adapter that cannot be merged.


class _Probe(NamedTuple):
    """Random inputs for one layer, and its outputs before the merge."""

    module: str
    inputs: torch.Tensor
    with_adapter: torch.Tensor
    without_adapter: torch.Tensor


def merge_and_check(live: Any, model: Any, binding: Binding) -> None:
    """Merge the adapter into `model`, which the PEFT model `live` wraps. Raise if a layer's output changes."""
    with library_errors(f"PEFT cannot merge {binding.adapter.files.label}", UNMERGED_HINT):
        probes = _probe_layers(model, binding)
        live.merge_and_unload()
        for probe in probes:
            error = (model.get_submodule(probe.module)(probe.inputs) - probe.with_adapter).norm()
            effect = (probe.with_adapter - probe.without_adapter).norm()
            if not error <= 0.01 * effect + 1e-4 * probe.with_adapter.norm():
                raise MaterializeError(
                    f"{binding.adapter.files.label}: PEFT's merge of {probe.module} does not compute what the live "
                    f"{binding.adapter.config.method} layer does",
                    UNMERGED_HINT,
                )


def _probe_layers(model: Any, binding: Binding) -> list[_Probe]:
    generator = torch.Generator().manual_seed(0)
    probes = []
    for name in binding.peft_modules:
        layer = model.get_submodule(name)
        kind = binding.layout.modules[name]
        if kind not in ("linear", "conv1d", "embedding") or not hasattr(layer, "get_base_layer"):
            continue
        rows, columns = binding.layout.shapes[f"{name}.weight"]
        if kind == "embedding":
            inputs = torch.randint(rows, (1, 8), generator=generator)
        else:
            inputs = torch.randn(1, 8, columns if kind == "linear" else rows, generator=generator)
        base_layer = layer.get_base_layer()
        inputs = inputs.to(base_layer.weight.device)
        probes.append(_Probe(name, inputs, layer(inputs), base_layer(inputs)))
    return probes
