"""Read every weight of a model folder, one file after the other, as vLLM's loader takes them."""

import sys
from pathlib import Path

buffer = bytearray(1 << 22)
shards = sorted(Path(sys.argv[1]).glob("*.safetensors")) or sys.exit(f"no weights are in {sys.argv[1]}")
for shard in shards:
    with shard.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
