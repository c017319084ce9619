"""Merge, and then read every weight as a loader would. The first argument is direct or buffered."""

import sys
from pathlib import Path

from peft_materialize.cli.main import main
from peft_materialize.storage import sink


def read(path):
    buffer = bytearray(1 << 22)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


if __name__ == "__main__":
    way, *flags = sys.argv[1:]
    if way == "buffered":
        sink._DIRECT_FROM = 1 << 62
    if code := main(flags):
        sys.exit(code)
    # One file after the other, as vLLM's loader takes them.
    for shard in sorted(Path(flags[flags.index("--output") + 1]).glob("*.safetensors")):
        read(shard)
