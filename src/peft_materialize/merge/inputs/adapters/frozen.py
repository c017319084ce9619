"""An adapter that was saved with frozen weights: in a trainer's shards, or in a file beside it."""

from peft_materialize.common.progress import Advance, Progress, in_parallel
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.tensors.dtypes import byte_size
from peft_materialize.formats.tensors.sources import Source, Tensors, same_values, start_next_output_tensor
from peft_materialize.merge.inputs.disk_names import part_of

from .keys import parameter_name
from .reading import Adapter


def drop_frozen(
    adapter: Adapter, base: Tensors, layout: Layout, workers: int | None = None, progress: Progress | None = None
) -> None:
    """Remove the adapter's weights that equal the base's. One that differs was trained or replaced, and stays."""
    to_compare = {}
    for key, source in list(adapter.tensors.items()):
        if not adapter.files.shards and adapter.spelled(key) not in adapter.beside:
            continue
        if ".original_module." in key:  # PEFT keeps it beside the copy that it trains
            del adapter.tensors[key]
        elif ".modules_to_save." in key:
            continue
        elif _is_packed(parameter_name(key), source, layout):
            del adapter.tensors[key]
        else:
            to_compare[key] = source
    sizes = {key: byte_size(source.numel, source.dtype) for key, source in to_compare.items()}

    def is_frozen(key: str, advance: Advance) -> bool:
        advance(0)
        start_next_output_tensor()  # frees the tensors that this thread has joined from shards before
        is_equal = _is_in_base(parameter_name(key), to_compare[key], base, layout)
        advance(sizes[key])
        return is_equal

    progress = progress or Progress()
    progress.on_stage("comparing the checkpoint's frozen weights with the base", sum(sizes.values()))
    keys = list(to_compare)
    for key, is_equal in zip(keys, in_parallel(is_frozen, keys, workers, progress), strict=True):
        if is_equal:
            del adapter.tensors[key]


def _is_packed(parameter: str, source: Source, layout: Layout) -> bool:
    """Return whether a tensor holds bitsandbytes' codes, which cannot be trained."""
    is_column = source.shape[1:] == (1,) and layout.shapes.get(parameter, source.shape) != source.shape
    return parameter.endswith(".weight") and (is_column or source.dtype in ("I8", "U8"))


def _is_in_base(parameter: str, source: Source, base: Tensors, layout: Layout) -> bool:
    """Return whether the base has these values, under the parameter's own name or as the tensors it is stored in."""
    if parameter in base and same_values(source, base[parameter]):
        return True
    if parameter in layout.rearranged_on_load or source.shape != layout.shapes.get(parameter):
        return False
    stored_names = [name for tied in layout.tied_with(parameter) for name in layout.stored_as.get(tied, [])]
    for name in stored_names:
        part = part_of(source, layout.placements[name], base[name].shape)
        if not same_values(part, base[name]):
            return False
    return bool(stored_names)
