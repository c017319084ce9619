"""An adapter in FSDP's or verl's shards, which often hold the frozen model too."""

from ..architecture.layout import Layout
from ..checkpoints.disk_names import part_of
from ..tensors.sources import Source, Tensors, same_values
from .keys import parameter_name
from .reading import Adapter


def drop_frozen(adapter: Adapter, base: Tensors, layout: Layout) -> None:
    """Forget the weights that equal the base's. One that differs was trained or replaced, and stays."""

    def is_in_base(parameter: str, source: Source) -> bool:
        if parameter in base and same_values(source, base[parameter]):
            return True
        names = [name for tied in layout.tied_with(parameter) for name in layout.stored_as.get(tied, [])]
        if not names or parameter in layout.opaque or source.shape != layout.shapes.get(parameter):
            return False
        return all(same_values(part_of(source, layout.placements[one], base[one].shape), base[one]) for one in names)

    for key, source in list(adapter.tensors.items()):
        is_replaced = ".original_module." in key  # PEFT keeps it beside the copy that it trains
        if is_replaced or (".modules_to_save." not in key and is_in_base(parameter_name(key), source)):
            del adapter.tensors[key]
