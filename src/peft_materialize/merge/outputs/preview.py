"""What `--dry-run` shows of a merge."""

from typing import Any

from peft_materialize.formats.tensors.dtypes import DTYPES
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.full_model import FullFineTune

from .shards import split

_FROM_MANIFEST = ("container", "layers_merged", "left_out", "missing_layers", "dequantized")


def describe_plan(merge: AdapterMerge | FullFineTune) -> dict[str, Any]:
    """Plan the merge, and return the `plan` of a dry run's JSON. An adapter is read, to refuse NaN and infinity."""
    plan = merge.make_plan()
    if isinstance(merge, AdapterMerge):
        for binding in merge.bindings:
            for source in binding.adapter.tensors.values():
                source.load()
    manifest = merge.describe().as_dict()
    shards = split(plan.tensors.values(), merge.spec.options.max_shard_size, plan.changed)
    return {
        "engine": plan.engine,
        "dtype": plan.main_dtype,
        "size": plan.size,
        "param_count": plan.param_count,
        **{name: manifest[name] for name in _FROM_MANIFEST if name in manifest},
        "shards": {shard.name: shard.size for shard in shards},
        "side_files": sorted({*plan.side_files, *merge.cards()}),
        "files": [
            {"checkpoint": label, "name": file.name, "role": str(file.role), "reason": file.reason}
            for label, files in zip(merge.labels[1:], merge.scanned_files(), strict=True)
            for file in files
        ],
        "tensors": {
            name: {"shape": list(tensor.shape), "dtype": DTYPES[tensor.dtype][0], "merged": name in plan.changed}
            for name, tensor in plan.tensors.items()
        },
    }
