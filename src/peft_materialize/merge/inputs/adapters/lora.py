"""Matches LoRA tensors to parameters, and brings them into the form that PEFT uses today."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.layout import Layout, Placement
from peft_materialize.formats.tensors.derived import Assembled, Block
from peft_materialize.formats.tensors.dtypes import FLOATS, Shape
from peft_materialize.formats.tensors.sources import Permuted, Source

from .keys import LORA_KEY, PEFT_PREFIX
from .names import Names
from .reading import Adapter

_ROLES = {
    "lora_A.weight": "A",
    "lora_embedding_A": "A",
    "lora_B.weight": "B",
    "lora_embedding_B": "B",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude",
}
_SPLIT_QKV = ("in_proj_q", "in_proj_k", "in_proj_v")


@dataclass(frozen=True)
class Lora:
    """The parameter changes by scale · B·A, or by its transpose. B is (out, r) and A is (r, in).

    For E fused experts, B is (out, r·E) and A is (E·r, in), and expert e changes by B[:, e::E] · A[e·r : (e+1)·r].
    """

    a: Source
    b: Source
    scale: float
    kind: str  # linear, conv1d, embedding, conv, or parameter for PEFT's target_parameters
    transposed: bool = False
    experts: int = 1
    magnitude: Source | None = None
    bias: Source | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts


@dataclass
class _Group:
    """The tensors of one module, or of one of the nested wrappers around it."""

    module: str
    depth: int
    parts: dict[str, Source]
    keys: dict[str, str]

    @property
    def a(self) -> Source:
        return self.parts["A"]

    @property
    def b(self) -> Source:
        return self.parts["B"]


def is_split_qkv(module: str, names: Names) -> str | None:
    """Return the fused module, if this is one of the three that Tinker trains a LoRA for in its place."""
    holder, _, leaf = module.rpartition(".")
    return names.module(f"{holder}.in_proj_qkv") if leaf in _SPLIT_QKV else None


def shapes_differ(adapter: Adapter, key: str, shape: Shape, parameter: str, base_shape: Shape) -> MaterializeError:
    """Return the error for a tensor that does not fit its parameter."""
    return MaterializeError(
        f"{adapter.files.label}: the shapes differ\n  {adapter.spelled(key)} is for {list(shape)}\n"
        f"  the base's {parameter} is {list(base_shape)}\n  {adapter.config.base_note}",
        "pass the model that it was trained on as --base",
    )


class LoraReader:
    """Collects one adapter's LoRAs, and checks each against the model and the config."""

    def __init__(self, adapter: Adapter, layout: Layout, names: Names) -> None:
        self._adapter = adapter
        self._config = adapter.config
        self._layout = layout
        self._names = names
        self.loras: dict[str, Lora] = {}  # by parameter
        self.ranks: dict[str, int] = {}  # by the key of each A in the file
        self.pieces: dict[Placement, tuple[_Group, float]] = {}
        self._literal: set[str] = set()  # patterns that match a module as its key spells it
        self.rewritten = False  # PEFT could not load these tensors as they are
        self.renested = False  # some LoRA belongs to another parameter than its nesting says

    def read(self, keys: list[str]) -> None:
        """Fill in `loras` from these keys of the adapter."""
        groups = self._grouped(keys)
        self._literal = self._config.patterns_matching({module for module, _ in groups})
        fused: list[tuple[_Group, str]] = []
        for group in groups.values():
            module = self._names.module(group.module)
            if module is None:
                self._add_piece(group, groups)
                continue
            parameter = self._parameter(group, module)
            if len(self._layout.shapes[parameter]) == 3 and self._layout.modules[module] != "conv":
                fused.append((group, parameter))
            else:
                self._add(parameter, group, self._matrix(group, module, parameter))
        for group, parameter in fused:
            self._add(parameter, group, self._experts(group, parameter, fused))
        by_parameter = defaultdict(list)
        for placement, (group, scale) in self.pieces.items():
            by_parameter[placement.parameter].append((placement, group, scale))
        for parameter, pieces in by_parameter.items():
            self._add(parameter, pieces[0][1], self._assembled(parameter, pieces))
            self.rewritten = True

    def _refuse(self, cause: str, hint: str = "save the adapter again") -> MaterializeError:
        return MaterializeError(f"{self._adapter.files.label}: {cause}", hint)

    def _add(self, parameter: str, group: _Group, lora: Lora) -> None:
        if parameter in self.loras:
            key = self._adapter.spelled(group.keys["A"])
            raise self._refuse(f"{key} is a second LoRA for {parameter}", "skip one of them with --ignore-keys")
        self.loras[parameter] = lora

    def _grouped(self, keys: list[str]) -> dict[tuple[str, int], _Group]:
        groups: dict[tuple[str, int], _Group] = {}
        for match in filter(None, map(LORA_KEY.fullmatch, keys)):
            key = match[0]
            place = match["module"], match["nesting"].count(".")
            group = groups.setdefault(place, _Group(*place, {}, {}))
            role = _ROLES[match["part"]]
            source = self._adapter.tensors[key]
            if role in group.parts or source.dtype not in FLOATS:
                raise self._refuse(f"{self._adapter.spelled(key)} is given twice, or is not a float tensor")
            group.parts[role] = source
            group.keys[role] = key
        for group in groups.values():
            self._check_complete(group)
        return groups

    def _check_complete(self, group: _Group) -> None:
        present = self._adapter.spelled(next(iter(group.keys.values())))
        stem = present[: present.rfind(".lora_")] if ".lora_" in present else group.module
        embedding = "lora_embedding_" in present
        for role, part, option in (
            ("A", "lora_embedding_A" if embedding else "lora_A.weight", None),
            ("B", "lora_embedding_B" if embedding else "lora_B.weight", None),
            ("magnitude", "lora_magnitude_vector", "use_dora"),
            ("bias", "lora_B.bias", "lora_bias"),
        ):
            needed = option is None or bool(self._config.get(option))
            if needed and role not in group.parts:
                raise self._refuse(f"{stem}.{part} is missing" + (f", and {option} is set" if option else ""))
            if not needed and role in group.parts:
                raise self._refuse(f"{stem}.{part} is there, but {option} is not set", "use the config of that run")
        if min(len(group.a.shape), len(group.b.shape)) < 2:
            raise self._refuse(
                f"{present} is flat, as FSDP and DeepSpeed ZeRO-3 leave their shards",
                "gather the weights before saving",
            )

    def _scale(self, group: _Group, rank: int, now: str, leaf: str = "") -> float:
        """Check the rank against the config, and return the LoRA's factor.

        Patterns are written for the names in training, which damaged keys no longer show.
        So one that matches no module as the keys spell it is tried on the other spellings.
        """
        saved = self._adapter.spelled(group.keys["A"]).split(PEFT_PREFIX, 1)[-1].partition(".lora_")[0]
        nested = group.module if group.module in self._layout.modules else f"{self._layout.prefix}.{group.module}"
        spellings = [name + leaf for name in (group.module, nested, saved.replace(".base_layer", ""), now)]
        stated = self._config.rank(spellings, self._literal)
        key = self._adapter.spelled(group.keys["A"])
        if stated not in (None, rank):
            hint = "use the config of the run that saved it"
            raise self._refuse(f"{key} has rank {rank}, but its config says {stated}", hint)
        self.ranks[key] = rank
        return self._config.scale(spellings, self._literal, rank)

    def _parameter(self, group: _Group, module: str) -> str:
        """PEFT nests one wrapper for each targeted parameter of a module, with the last one outermost."""
        shapes = self._layout.shapes
        if self._layout.modules[module] not in ("other", "transposed") and not group.depth:
            return f"{module}.weight"
        own = [name for name, shape in shapes.items() if name.rpartition(".")[0] == module and len(shape) > 1]
        targeted = [
            name for name in own if any(map(self._config.targets_parameter, (name, group.module + name[len(module) :])))
        ]
        fitting = [name for name in own if self._orientations(group, shapes[name])]
        if group.depth < len(targeted):
            by_nesting = targeted[-1 - group.depth]
            if by_nesting in fitting or len(fitting) != 1 or fitting[0] not in targeted:
                return by_nesting
            self.renested = True  # quantizing the experts puts their parameters in alphabetical order
        if len(fitting) == 1 or len(own) == 1:
            return (fitting or own)[0]
        raise self._refuse(
            f"cannot tell which parameter of {module} {self._adapter.spelled(group.keys['A'])} belongs to",
            f"check the base and the config's target_parameters ({self._config.base_note})",
        )

    @staticmethod
    def _orientations(group: _Group, shape: Shape) -> list[bool]:
        """Return the values of `transposed` for which the product B·A has this shape."""
        product = (group.b.shape[0], math.prod(group.a.shape[1:]))
        if group.a.shape[0] != math.prod(group.b.shape[1:]) or (len(shape) == 3 and group.a.shape[0] % shape[0]):
            return []
        return [flip for flip, oriented in ((False, product), (True, product[::-1])) if oriented == shape[-2:]]

    def _misfit(self, group: _Group, parameter: str, shape: Shape, flip: bool = False) -> MaterializeError:
        key = group.keys["A"]
        if group.a.shape[0] != math.prod(group.b.shape[1:]):
            return self._refuse(
                f"the shapes differ: {self._adapter.spelled(key)} is {list(group.a.shape)}, its B {list(group.b.shape)}"
            )
        product = (group.b.shape[0], *group.a.shape[1:])
        error = shapes_differ(self._adapter, key, product[::-1] if flip else product, parameter, shape)
        factors = f"\n  its A is {list(group.a.shape)} and its B {list(group.b.shape)}"
        return MaterializeError(error.message + factors, error.hint)

    def _matrix(self, group: _Group, module: str, parameter: str) -> Lora:
        """Return the LoRA of a parameter that is no stack of experts."""
        shape = self._layout.shapes[parameter]
        kind = self._layout.modules[module]
        leaf = parameter[len(module) :]
        by_parameter = self._config.targets_parameter(group.module + leaf)
        if by_parameter or kind in ("other", "transposed"):
            kind = "parameter"
        elif self._layout.architecture is None and "lora_embedding_" in group.keys["A"]:
            kind = "embedding"
        elif self._layout.architecture is None and self._config.get("fan_in_fan_out"):
            kind = "conv1d"
        flip = kind in ("conv1d", "embedding")
        if flip not in self._orientations(group, (shape[0], math.prod(shape[1:]))):
            raise self._misfit(group, parameter, shape, flip)
        for role in group.parts.keys() & {"magnitude", "bias"}:
            if group.parts[role].numel != group.b.shape[0]:
                raise shapes_differ(self._adapter, group.keys[role], group.parts[role].shape, parameter, shape)
        if "bias" in group.parts and f"{module}.bias" not in self._layout.shapes:
            raise self._refuse(
                f"lora_bias trained {self._adapter.spelled(group.keys['bias'])}, but {module} has no bias to hold it",
                "evaluate it unmerged, or skip those tensors with --ignore-keys and set lora_bias to false",
            )
        scale = self._scale(group, group.a.shape[0], module, leaf if by_parameter else "")
        return Lora(group.a, group.b, scale, kind, flip, 1, group.parts.get("magnitude"), group.parts.get("bias"))

    def _experts(self, group: _Group, parameter: str, fused: list[tuple[_Group, str]]) -> Lora:
        """Return the LoRA of a stack of experts, in today's orientation and order."""
        shape = self._layout.shapes[parameter]
        module, _, leaf = parameter.rpartition(".")
        fitting = self._orientations(group, shape)
        if not fitting or len(group.parts) != 2:
            raise self._misfit(group, parameter, shape)
        today = self._layout.modules[module] == "transposed"
        saved = fitting[0] if len(fitting) == 1 else self._square_orientation(parameter, today, fused)
        experts = shape[0]
        a = group.a
        b = group.b
        rank = a.shape[0] // experts
        grouped = self._config.get("grouped_experts", {})
        if grouped.get(leaf, grouped.get("*")):
            self.rewritten = True
            b = Permuted(b.shape, b, (-1, experts, rank), (0, 2, 1))
        if saved != today:  # (B·A)ᵀ = Aᵀ·Bᵀ, with each factor moved into the other's order of experts
            self.rewritten = True
            a = Permuted((group.a.shape[0], b.shape[0]), b, (-1, rank, experts), (2, 1, 0))
            b = Permuted(group.a.shape[::-1], group.a, (experts, rank, -1), (2, 1, 0))
        return Lora(a, b, self._scale(group, rank, module, f".{leaf}"), "parameter", today, experts)

    def _square_orientation(self, parameter: str, today: bool, fused: list[tuple[_Group, str]]) -> bool:
        """Shapes cannot tell here. PEFT transposed always up to 0.18, and in 0.19.0 exactly where it now does not."""
        for other, name in fused:
            fitting = self._orientations(other, self._layout.shapes[name])
            if len(fitting) == 1:
                return fitting[0]
        version = self._config.peft_version
        if version is None:
            raise self._refuse(
                f"{parameter} is square, and PEFT releases differ on whether its LoRA is transposed",
                'add the release that saved it to adapter_config.json, as "peft_version": "0.17.1"',
            )
        if version < (0, 19, 0):
            return True
        return not today if version == (0, 19, 0) else today

    def _add_piece(self, group: _Group, groups: dict[tuple[str, int], _Group]) -> None:
        """Note the LoRA of a module that is now part of a fused parameter."""
        piece = self._names.piece(group.module)
        if piece:
            shape = self._names.piece_shape(piece)
        else:
            holder, _, leaf = group.module.rpartition(".")
            parameter = f"{is_split_qkv(group.module, self._names)}.weight"
            absent = [name for name in _SPLIT_QKV if (f"{holder}.{name}", 0) not in groups]
            if absent:
                raise self._refuse(f"{holder}.{absent[0]}.lora_A.weight is missing: q, k and v share one matrix")
            heights = [groups[f"{holder}.{name}", 0].b.shape[0] for name in _SPLIT_QKV]
            rows, columns = self._layout.shapes[parameter]
            if sum(heights) != rows:
                raise shapes_differ(self._adapter, group.keys["B"], (sum(heights), columns), parameter, (rows, columns))
            piece = Placement(parameter, None, sum(heights[: _SPLIT_QKV.index(leaf)]), whole=False)
            shape = (group.b.shape[0], columns)
        if False not in self._orientations(group, shape):
            raise self._misfit(group, piece.parameter, shape)
        if len(group.parts) != 2 or piece in self.pieces:
            raise self._refuse(
                f"{group.module} is part of the fused {piece.parameter}, which takes one plain LoRA for each part",
                "DoRA and lora_bias cannot be merged there: evaluate it unmerged",
            )
        self.pieces[piece] = group, self._scale(group, group.a.shape[0], group.module)

    def _assembled(self, parameter: str, pieces: list[tuple[Placement, _Group, float]]) -> Lora:
        """Make one LoRA for a fused parameter: the parts' A stacked, and their B along a diagonal."""
        *stack, rows, columns = self._layout.shapes[parameter]
        experts = math.prod(stack)
        _, _, scale = pieces[0]
        used: dict[int, int] = defaultdict(int)
        a_blocks = []
        b_blocks = []
        for placement, group, own_scale in pieces:
            expert = placement.expert or 0
            a_blocks.append(Block(group.a, expert, used[expert], 0))
            b_blocks.append(Block(group.b, expert, placement.row, used[expert], own_scale / scale))
            used[expert] += group.a.shape[0]
        rank = max(used.values())
        a = Assembled((experts * rank, columns), (experts, rank, columns), (0, 1, 2), a_blocks)
        b = Assembled((rows, rank * experts), (experts, rows, rank), (1, 2, 0), b_blocks)
        kind = "linear" if self._layout.modules[parameter.rpartition(".")[0]] == "linear" else "parameter"
        return Lora(a, b, scale, kind, False, experts)
