"""Any PEFT method, a module at a time. PEFT merges a model that holds one module alone, when its tensor is written."""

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

from .template import Template

if TYPE_CHECKING:
    import torch

_KINDS = ("linear", "conv1d", "embedding")


class ModuleMerger:
    """One adapter's modules. Raises NotStreamable if one of them cannot be merged alone."""

    def __init__(self, binding: Binding, template: Template) -> None:
        self._binding, layout, method = binding, binding.layout, binding.adapter.config.method
        if method in WHOLE_MODEL:
            raise NotStreamable(f"what {method} does to one module depends on the others")
        self._modules = [*binding.peft_modules, *(name.rpartition(".")[0] for name in binding.loras)]
        self._before: dict[str, PlannedTensor] = {}  # by parameter, as earlier adapters have left it
        entangled = {*binding.rows, *binding.resized, *layout.rearranged_on_load}
        if moves_base(binding.adapter.config):  # it moves a weight for all who share it, and before any is replaced
            entangled |= {*binding.saved, *(name for group in layout.ties for name in group)}
        for module in self._modules:
            if layout.modules[module] not in _KINDS and method != "LN_TUNING":
                raise NotStreamable(f"it uses {method} on {module}, which is neither linear nor an embedding")
            for parameter in layout.shapes.keys() & {f"{module}.weight", f"{module}.bias"}:
                places = template.places(parameter)
                is_whole = len(places) == 1 and all(place.whole for place in places.values())
                if not is_whole or parameter in entangled or module in layout.unmergeable:
                    raise NotStreamable(f"it uses {method} on {parameter}, which is rearranged, tied or replaced")
                tensor, saved = template.tensors[next(iter(places))], binding.saved.get(parameter)
                self._before[parameter] = PlannedTensor(tensor.name, saved, "F32") if saved else tensor
        self._keys: dict[str | None, list[str]] = defaultdict(list)  # by module, and None for what all share
        for key in binding.peft_tensors:
            self._keys[None if is_shared(key.removeprefix(PEFT_PREFIX)) else self._module_of(key)].append(key)
        self._lock = threading.Lock()
        self._last: dict[str, torch.Tensor] = {}  # of the last module, what has not been asked for yet

    def _module_of(self, key: str) -> str | None:
        name = key.removeprefix(PEFT_PREFIX)
        while name and name not in self._binding.peft_modules:
            name = name.rpartition(".")[0]
        return name or None

    def results(self) -> dict[str, Source]:
        """By parameter. A bias is among them, since some methods scale it."""
        return {parameter: _Merged(self, parameter, tensor.shape) for parameter, tensor in self._before.items()}

    def take(self, parameter: str) -> torch.Tensor:
        """One module at a time, whatever the number of workers, and on a thread that may use every core."""
        with self._lock, ThreadPoolExecutor(1) as thread:
            if parameter not in self._last:
                self._last = {}
                self._last = thread.submit(self._merge, parameter.rpartition(".")[0]).result()
            return self._last.pop(parameter)

    def _merge(self, module: str) -> dict[str, torch.Tensor]:
        from peft_materialize.formats.architecture.quiet import using_peft
        from peft_materialize.merge.compute.kernels.precision import exact_arithmetic

        from .lone_module import merge_alone

        # Tensors that all modules share are sized for all, so one of each other shape stands beside this one.
        shapes = {self._before[f"{name}.weight"].shape: name for name in [*self._modules, module] if self._keys[None]}
        present, tensors = {module, *shapes.values()}, self._binding.peft_tensors
        binding = dataclasses.replace(
            self._binding,
            loras={name: lora for name, lora in self._binding.loras.items() if name == f"{module}.weight"},
            peft_modules={now: then for now, then in self._binding.peft_modules.items() if now in present},
            peft_tensors={key: tensors[key] for name in (None, *present) for key in self._keys[name]},
            saved={}, rows={}, resized={}, verbatim=False,
            layout=dataclasses.replace(self._binding.layout, ties=[]),
        )  # fmt: skip
        before = {name: tensor for name, tensor in self._before.items() if name.rpartition(".")[0] in present}
        with using_peft(), exact_arithmetic():
            return merge_alone(module, binding, before)


class _Merged(Computed):
    """Kept while its tensor is written, which may take several passes, and no longer."""

    kept_for_tensors = 0

    def __init__(self, merger: ModuleMerger, parameter: str, shape: Shape) -> None:
        super().__init__(shape, "F32")
        self._merger, self._parameter = merger, parameter

    def compute(self) -> torch.Tensor:
        return self._merger.take(self._parameter)
