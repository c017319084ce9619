"""Maps the names that a model had in training to the names that it has in transformers now.

A name is rewritten by one of a few whole prefixes, and must then match exactly. Suffixes are never matched:
`mtp.layers.0` and `visual.blocks.0` would collide with the text tower.
"""

import difflib
import re
from collections.abc import Iterable

from peft_materialize.formats.architecture.layout import Layout, Placement
from peft_materialize.formats.tensors.dtypes import Shape

# Two spellings of an expert's three matrices.
_EXPERT_MATRICES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Names:
    """The names of one model, as one adapter spells them. `part` is the sub-model that the adapter was put on."""

    def __init__(self, layout: Layout, trained_modules: Iterable[str], part: str = "") -> None:
        self._layout = layout
        self._part = f"{part}." if part else ""
        self.pieces: dict[str, Placement] = {}  # the modules that are now parts of a fused parameter
        self._piece_rows: dict[str, set[int]] = {}  # for each fused parameter, the rows at which its parts start
        tables = [
            {name: name for name in layout.modules},
            self._modules_on_disk(layout.placements),
            self._modules_on_disk(layout.published),
        ]
        self._rewrites = _prefix_rewrites(layout, part)
        trained = set(trained_modules)

        def count_matches(spelling: tuple[str, str, dict[str, str]]) -> int:
            old, new, table = spelling
            return sum(_rewritten(name, old, new) in table for name in trained)

        # The spelling that explains most of the adapter's names is tried first.
        spellings = [(old, new, table) for old, new in self._rewrites for table in tables]
        self._spellings = sorted(spellings, key=count_matches, reverse=True)
        # An adapter with a LoRA for each expert asks for each of 50,000 names several times.
        self._found_modules: dict[str, str | None] = {}

    def _modules_on_disk(self, placements: dict[str, Placement]) -> dict[str, str]:
        """Return today's module for each module name in the files, and note the pieces of fused parameters."""
        modules = {}
        for name, placement in placements.items():
            module, _, leaf = name.rpartition(".")
            target, _, target_leaf = placement.parameter.rpartition(".")
            is_rearranged = placement.transposed or placement.parameter in self._layout.rearranged_on_load
            if placement.whole or (leaf == target_leaf and leaf != "weight"):
                modules[module] = target
            elif leaf == "weight" and not is_rearranged:
                self.pieces[module] = placement
                self._piece_rows.setdefault(placement.parameter, set()).add(placement.row)
        return modules

    def module(self, name: str) -> str | None:
        """Return today's name for a module, or None if the model has no such module."""
        if name not in self._found_modules:
            matches = (table.get(_rewritten(name, old, new)) for old, new, table in self._spellings)
            self._found_modules[name] = next((match for match in matches if match is not None), None)
        return self._found_modules[name]

    def parameter(self, name: str) -> str | None:
        """Return today's name for a parameter, or None if the model has no such parameter."""
        holder, _, leaf = name.rpartition(".")
        found = f"{self.module(holder)}.{leaf}" if holder else name
        return found if found in self._layout.shapes else None

    def piece(self, name: str) -> Placement | None:
        """Return the place of a module, such as one expert's matrix, that is now part of a fused parameter."""
        holder, _, leaf = name.rpartition(".")
        for spelling in (name, f"{holder}.{_EXPERT_MATRICES.get(leaf, leaf)}"):
            for old, new in self._rewrites:
                found = self.pieces.get(_rewritten(spelling, old, new))
                if found:
                    return found
        return None

    def piece_shape(self, piece: Placement) -> Shape:
        """Return the shape that the piece had as a module of its own."""
        rows, columns = self._layout.shapes[piece.parameter][-2:]
        later = [row for row in self._piece_rows[piece.parameter] if row > piece.row]
        return min(later, default=rows) - piece.row, columns

    def split(self, key: str) -> tuple[str, str, str] | None:
        """Cut a key after the last module with weights. Return its name in training, its name today, and the rest."""
        parts = key.split(".")
        for count in range(len(parts) - 1, 0, -1):
            name = ".".join(parts[:count])
            module = self.module(name)
            if module is None:
                continue
            rest = parts[count:]
            has_weights = f"{module}.weight" in self._layout.shapes or "base_layer" in rest
            return (name, module, ".".join(rest)) if has_weights or len(rest) == 1 else None
        return None

    def in_training(self) -> dict[str, str]:
        """Return today's name for every module that the trained model had, by its name in training."""
        old, new, table = self._spellings[0]
        modules = {old + name.removeprefix(new): found for name, found in table.items() if name.startswith(new)}
        if old == "model." and self._layout.output_embedding:
            modules["lm_head"] = self._layout.output_embedding
        return {
            name.removeprefix(self._part): module for name, module in modules.items() if name.startswith(self._part)
        }

    def nearest(self, name: str) -> str | None:
        """Return the module whose name is most like this one, for an error message."""
        weighted = [
            trained for trained, module in self.in_training().items() if f"{module}.weight" in self._layout.shapes
        ]
        matches = difflib.get_close_matches(name, weighted or list(self._layout.modules), n=1, cutoff=0)
        return matches[0] if matches else None


def _prefix_rewrites(layout: Layout, part: str) -> list[tuple[str, str]]:
    """List the pairs of a prefix in training and the prefix that stands for it today."""
    backbone = f"{layout.prefix}."
    tower = f"{layout.text_tower}."
    rewrites = [("", "")]
    if layout.prefix:  # trained on the backbone alone, or a level of nesting was lost or gained
        rewrites += [("", backbone), (backbone, "")]
    if "thinker" in layout.modules:  # trained on the part of an omni model that writes text
        rewrites += [("", "thinker.")]
    if layout.text_tower:  # trained on a container's text model
        rewrites += [("model.", tower), ("", tower)]
        # That model may be more than the decoder, as OPT's and T5's are.
        holders = [tower[: dot.end()] for dot in re.finditer(r"\.", layout.text_tower)]
        rewrites += [("", holder) for holder in holders if ("", holder) not in rewrites]
    if layout.output_embedding:
        rewrites += [("lm_head", layout.output_embedding)]
    if part and not layout.text_tower:  # the model around it is the trainer's own
        rewrites += [(f"{part}.{old}", new) for old, new in rewrites]
    elif re.search(r"language|llm|text", part):
        rewrites += [(f"{part}.model.", tower), (f"{part}.", tower)]
    return rewrites


def _rewritten(name: str, old: str, new: str) -> str:
    """Replace a name's prefix. A name without that prefix gives a text that is in no table."""
    return new + name[len(old) :] if name.startswith(old) else "\0"
