"""The shard-by-shard merges of axolotl and tinker-cookbook, behind our three flags. scripts/benchmark installs them."""

import argparse
import importlib.util
import sys
import types
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("library", choices=["axolotl", "tinker_cookbook"])
for flag in ("--base", "--adapter", "--output"):
    parser.add_argument(flag, required=True)
args = parser.parse_args()

# These packages import a training stack or a service client on load, and the merges need neither.
site = Path(importlib.util.find_spec(args.library).origin).parents[1]
for name in ("axolotl.cli", "axolotl.cli.utils", "tinker_cookbook.weights"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(site.joinpath(*name.split(".")))]

if args.library == "axolotl":
    from axolotl.cli.utils.lora_merge import merge_lora_sharded_efficient

    merge_lora_sharded_efficient(args.base, args.adapter, args.output, device="cpu")
else:
    from tinker_cookbook.weights._export import build_hf_model

    build_hf_model(
        base_model=args.base, adapter_path=args.adapter, output_path=args.output, merge_strategy="shard", device="cpu"
    )
