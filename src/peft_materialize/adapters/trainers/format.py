"""What a trainer's format can say about a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...tensors.sources import Source, Tensors

Config = dict[str, Any]


@dataclass(frozen=True)
class TrainerFormat:
    """Checkpoints seldom name their trainer, so every format is asked, and each leaves alone what is not its own."""

    weights: tuple[str, ...] = ()  # its names for the adapter's weights file
    # Where the adapter lies in a checkpoint -> where its tokenizer may lie, the last one winning.
    homes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Into PEFT's terms. The tensors' hooks get adapter_config.json as it is stored.
    rewrite_config: Callable[[Config, str], Config] = lambda config, label: config
    rewrite_key: Callable[[str, Source, Config], tuple[str, Source]] = lambda key, source, config: (key, source)
    rewrite_tensors: Callable[[Tensors, Config], Tensors] = lambda tensors, config: tensors
