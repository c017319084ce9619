"""Lets PEFT merge any of its methods without loading the whole model.

When a module's tensor is about to be written, we build a model that holds only that module, and PEFT merges that.
"""

from __future__ import annotations

import dataclasses
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from peft_materialize.common.errors import NotStreamable
from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.formats.tensors.sources import Computed, Source
from peft_materialize.merge.compute.plan import PlannedTensor
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.keys import PEFT_PREFIX, is_shared
from peft_materialize.merge.inputs.adapters.methods import WHOLE_MODEL, moves_base

from .output_model import OutputModel

if TYPE_CHECKING:
    import torch

_MERGEABLE_KINDS = ("linear", "conv1d", "embedding")


class ModuleMerger:
    """Merges one adapter's modules on demand. Creating it raises NotStreamable if one cannot be merged alone."""

    def __init__(self, binding: Binding, output: OutputModel) -> None:
        self._binding = binding
        self._modules = [*binding.peft_modules, *(name.rpartition(".")[0] for name in binding.loras)]
        self._before = _parameters_before_merge(self._modules, binding, output)
        # The keys of the adapter's tensors for each module. Those that all modules share are under None.
        self._keys: dict[str | None, list[str]] = defaultdict(list)
        for key in binding.peft_tensors:
            self._keys[self._module_of(key)].append(key)
        self._lock = threading.Lock()
        # The parameters of the latest merged module that have not been taken yet.
        self._pending: dict[str, torch.Tensor] = {}

    def _module_of(self, key: str) -> str | None:
        name = key.removeprefix(PEFT_PREFIX)
        if is_shared(name):
            return None
        while name and name not in self._binding.peft_modules:
            name = name.rpartition(".")[0]
        return name or None

    def results(self) -> dict[str, Source]:
        """Return a source of the merged values of each parameter. Biases are included, as some methods scale them."""
        return {parameter: _Merged(self, parameter, tensor.shape) for parameter, tensor in self._before.items()}

    def take(self, parameter: str) -> torch.Tensor:
        """Return a merged parameter in fp32, and keep no reference to it.

        Only one module is merged at a time, which bounds the memory. That happens in a new thread, because torch is
        limited to one core in the calling worker.
        """
        with self._lock, ThreadPoolExecutor(1) as thread:
            if parameter not in self._pending:
                self._pending = {}  # frees the previous module first
                self._pending = thread.submit(self._merge, parameter.rpartition(".")[0]).result()
            return self._pending.pop(parameter)

    def _merge(self, module: str) -> dict[str, torch.Tensor]:
        from peft_materialize.formats.architecture.quiet import using_peft
        from peft_materialize.merge.compute.kernels.precision import exact_arithmetic

        from .lone_module import merge_alone

        present = {module}
        if self._keys[None]:
            # Shared tensors, as in VeRA, are sized to fit all modules. So one module of each shape must be present.
            module_by_shape = {self._before[f"{name}.weight"].shape: name for name in [*self._modules, module]}
            present.update(module_by_shape.values())
        tensors = self._binding.peft_tensors
        binding = dataclasses.replace(
            self._binding,
            loras={name: lora for name, lora in self._binding.loras.items() if name == f"{module}.weight"},
            peft_modules={name: saved for name, saved in self._binding.peft_modules.items() if name in present},
            peft_tensors={key: tensors[key] for name in (None, *present) for key in self._keys[name]},
            saved={}, rows={}, resized={}, verbatim=False,
            layout=dataclasses.replace(self._binding.layout, ties=[]),
        )  # fmt: skip
        before = {name: tensor for name, tensor in self._before.items() if name.rpartition(".")[0] in present}
        with using_peft(), exact_arithmetic():
            return merge_alone(module, binding, before)


def _parameters_before_merge(modules: list[str], binding: Binding, output: OutputModel) -> dict[str, PlannedTensor]:
    """Return the modules' parameters as earlier adapters left them, or raise if a module cannot be merged alone."""
    layout = binding.layout
    method = binding.adapter.config.method
    if method in WHOLE_MODEL:
        raise NotStreamable(f"what {method} does to one module depends on the others")
    entangled = {*binding.rows, *binding.resized, *layout.rearranged_on_load}
    if moves_base(binding.adapter.config):
        # Its initialization changes a weight under all of its tied names, and before any saved weight replaces it.
        entangled |= {*binding.saved, *(name for group in layout.ties for name in group)}
    before = {}
    for module in modules:
        if layout.modules[module] not in _MERGEABLE_KINDS and method != "LN_TUNING":
            raise NotStreamable(f"it uses {method} on {module}, which is neither linear nor an embedding")
        for parameter in layout.shapes.keys() & {f"{module}.weight", f"{module}.bias"}:
            places = output.places(parameter)
            is_whole = len(places) == 1 and all(place.whole for place in places.values())
            if not is_whole or parameter in entangled or module in layout.unmergeable:
                raise NotStreamable(f"it uses {method} on {parameter}, which is rearranged, tied or replaced")
            [name] = places
            saved = binding.saved.get(parameter)
            before[parameter] = PlannedTensor(name, saved, "F32") if saved else output.tensors[name]
    return before


class _Merged(Computed):
    """A merged parameter. It is kept only while its tensor is being written, which may take several passes."""

    kept_for_tensors = 0

    def __init__(self, merger: ModuleMerger, parameter: str, shape: Shape) -> None:
        super().__init__(shape, "F32")
        self._merger = merger
        self._parameter = parameter

    def compute(self) -> torch.Tensor:
        return self._merger.take(self._parameter)
