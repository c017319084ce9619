"""Reads torch's sharded safetensors, as NeMo-RL and Automodel save them. Each file's metadata locates its blocks."""

import json
from collections import defaultdict
from collections.abc import Iterable

from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.formats.tensors.files import read_header
from peft_materialize.formats.tensors.sources import Source, Tensors

from .blocks import join_blocks


def read_sharded_safetensors(files: Iterable[InputFile]) -> Tensors:
    """Return the model's tensors, given every rank's file.

    No file states a tensor's whole shape, so a missing last block is noticed only later, against the model's config.
    """
    blocks: dict[str, dict[Shape, Source]] = defaultdict(dict)
    for file in files:
        tensors, metadata = read_header(file)
        places = json.loads(metadata["DCP_SHARDING_INFO"]) if tensors else {}
        for name, block in tensors.items():
            if block.numel:
                blocks[name][tuple(places[name]["saved_offsets"])] = block
    return {name: join_blocks(name, _extent(parts), parts) for name, parts in blocks.items()}


def _extent(blocks: dict[Shape, Source]) -> Shape:
    """Return the smallest shape that holds all the blocks."""
    ends = [[start + size for start, size in zip(corner, block.shape, strict=True)] for corner, block in blocks.items()]
    return tuple(map(max, zip(*ends, strict=True)))
