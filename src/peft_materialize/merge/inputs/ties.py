"""The layouts of one base, with the ties that its stored values bear out."""

from typing import Any

from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.tensors.sources import same_values

from .base import Base


class BaseLayouts:
    """The layouts of one base's tensors, under the configs that adapters give it."""

    def __init__(self, base: Base, trust_remote_code: bool) -> None:
        self.base = base
        self._remote_code = base.remote_code(trust_remote_code)
        self.untied: set[str] = set()  # parameters that an earlier adapter has separated

    @property
    def may_have_conv1d(self) -> bool:
        """Whether any code in the base's folder names GPT-2's transposed layer. That can only lead to a refusal."""
        location = self.base.location
        code = [location.open(name) for name in location.names() if name.endswith(".py")]
        return any(b"Conv1D" in file.read(0, file.size) for file in code)

    def of(self, config: dict[str, Any], task: str | None = None) -> Layout:
        """Return the layout under this config. `task` asks for another head than the config's own."""
        layout = declared_layout(config, task, self.base.tensors, self._remote_code)
        groups = [self._really_tied(layout, group) for group in layout.ties if not self.untied & set(group)]
        layout.ties = [group for group in groups if len(group) > 1]
        return layout

    def _really_tied(self, layout: Layout, group: list[str]) -> list[str]:
        """transformers does not tie a tensor that is stored with other values, as FLAN-T5's head is."""
        stored = {name: self.base.tensors[layout.stored_as[name][0]] for name in group if name in layout.stored_as}
        first = next(iter(stored.values()), None)
        return [name for name in group if first is None or same_values(first, stored.get(name, first))]
