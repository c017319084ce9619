"""An adapter that was saved with frozen weights: in a trainer's shards, or in a file beside it."""

from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.tensors.sources import Source, Tensors, same_values
from peft_materialize.merge.inputs.disk_names import part_of

from .keys import parameter_name
from .reading import Adapter


def drop_frozen(adapter: Adapter, base: Tensors, layout: Layout) -> None:
    """Forget the weights that equal the base's. One that differs was trained or replaced, and stays."""

    def is_in_base(parameter: str, source: Source) -> bool:
        if parameter in base and same_values(source, base[parameter]):
            return True
        names = [name for tied in layout.tied_with(parameter) for name in layout.stored_as.get(tied, [])]
        if not names or parameter in layout.rearranged_on_load or source.shape != layout.shapes.get(parameter):
            return False
        return all(same_values(part_of(source, layout.placements[one], base[one].shape), base[one]) for one in names)

    def is_packed(parameter: str, source: Source) -> bool:
        """bitsandbytes' codes, which cannot be trained."""
        is_column = source.shape[1:] == (1,) and layout.shapes.get(parameter, source.shape) != source.shape
        return parameter.endswith(".weight") and (is_column or source.dtype in ("I8", "U8"))

    for key, source in list(adapter.tensors.items()):
        if not adapter.files.shards and adapter.spelled(key) not in adapter.beside:
            continue
        is_replaced = ".original_module." in key  # PEFT keeps it beside the copy that it trains
        name, is_copy = parameter_name(key), ".modules_to_save." in key
        if is_replaced or (not is_copy and (is_packed(name, source) or is_in_base(name, source))):
            del adapter.tensors[key]
