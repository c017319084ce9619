"""From the names that a model had in training to the names that it has in transformers now.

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
    def __init__(self, layout: Layout, trained_modules: Iterable[str], part: str = "") -> None:
        """`part` is the sub-model that the adapter was put on, and starts each of its names."""
        self._layout, self._part = layout, f"{part}." if part else ""
        self.pieces: dict[str, Placement] = {}
        self._piece_rows: dict[str, set[int]] = {}
        tables = [{name: name for name in layout.modules}]
        for placements in (layout.placements, layout.published):
            tables.append({})
            for name, placement in placements.items():
                (module, _, leaf), (target, _, target_leaf) = name.rpartition("."), placement.parameter.rpartition(".")
                if placement.whole or (leaf == target_leaf != "weight"):
                    tables[-1][module] = target
                elif (
                    leaf == "weight"
                    and placement.parameter not in layout.rearranged_on_load
                    and not placement.transposed
                ):
                    self.pieces[module] = placement
                    self._piece_rows.setdefault(placement.parameter, set()).add(placement.row)
        backbone, tower = f"{layout.prefix}.", f"{layout.text_tower}."
        self._rewrites = [("", "")]
        if layout.prefix:  # trained on the backbone alone, or a level of nesting was lost or gained
            self._rewrites += [("", backbone), (backbone, "")]
        if "thinker" in layout.modules:  # trained on the part of an omni model that writes text
            self._rewrites += [("", "thinker.")]
        if layout.text_tower:  # trained on a container's text model
            self._rewrites += [("model.", tower), ("", tower)]
            # That model may be more than the decoder, as OPT's and T5's are.
            holders = [tower[: dot.end()] for dot in re.finditer(r"\.", layout.text_tower)]
            self._rewrites += [("", holder) for holder in holders if ("", holder) not in self._rewrites]
        if layout.output_embedding:
            self._rewrites += [("lm_head", layout.output_embedding)]
        if part and not layout.text_tower:  # the model around it is the trainer's own
            self._rewrites += [(self._part + old, new) for old, new in self._rewrites]
        elif re.search(r"language|llm|text", part):
            self._rewrites += [(f"{self._part}model.", tower), (self._part, tower)]
        trained = set(trained_modules)
        self._spellings = sorted(
            ((old, new, table) for old, new in self._rewrites for table in tables),
            key=lambda spelling: -sum(_rewritten(name, *spelling[:2]) in spelling[2] for name in trained),
        )

    def module(self, name: str) -> str | None:
        for old, new, table in self._spellings:
            if (found := table.get(_rewritten(name, old, new))) is not None:
                return found
        return None

    def parameter(self, name: str) -> str | None:
        holder, _, leaf = name.rpartition(".")
        found = f"{self.module(holder)}.{leaf}" if holder else name
        return found if found in self._layout.shapes else None

    def piece(self, name: str) -> Placement | None:
        """For a module, such as one expert's matrix, that is now part of a fused parameter."""
        holder, _, leaf = name.rpartition(".")
        for spelling in (name, f"{holder}.{_EXPERT_MATRICES.get(leaf, leaf)}"):
            for old, new in self._rewrites:
                if found := self.pieces.get(_rewritten(spelling, old, new)):
                    return found
        return None

    def piece_shape(self, piece: Placement) -> Shape:
        rows, columns = self._layout.shapes[piece.parameter][-2:]
        later = [row for row in self._piece_rows[piece.parameter] if row > piece.row]
        return min(later, default=rows) - piece.row, columns

    def split(self, key: str) -> tuple[str, str, str] | None:
        """The longest start of a key that is a module with weights: its name then, its name now, and the rest."""
        parts = key.split(".")
        for count in range(len(parts) - 1, 0, -1):
            if (module := self.module(name := ".".join(parts[:count]))) is not None:
                has_weights = f"{module}.weight" in self._layout.shapes or "base_layer" in parts[count:]
                return (name, module, ".".join(parts[count:])) if has_weights or count == len(parts) - 1 else None
        return None

    def in_training(self) -> dict[str, str]:
        """Every module that the trained model had, by its name then."""
        old, new, table = self._spellings[0]
        modules = {old + name.removeprefix(new): found for name, found in table.items() if name.startswith(new)}
        if old == "model." and self._layout.output_embedding:
            modules["lm_head"] = self._layout.output_embedding
        return {then.removeprefix(self._part): now for then, now in modules.items() if then.startswith(self._part)}

    def nearest(self, name: str) -> str | None:
        weighted = [then for then, now in self.in_training().items() if f"{now}.weight" in self._layout.shapes]
        return next(iter(difflib.get_close_matches(name, weighted or list(self._layout.modules), 1, 0)), None)


def _rewritten(name: str, old: str, new: str) -> str:
    return new + name[len(old) :] if name.startswith(old) else "\0"
