"""Saying before it starts that a check will not fit."""

from ..errors import MaterializeError
from ..operations.operation import Operation
from ..units import format_size


def check_fits_in_memory(operation: Operation) -> None:
    """The logit check holds one whole model in fp32. A device map is checked when the model is loaded."""
    import psutil

    recipe, needed = operation.recipe, 4 * operation.plan.param_count
    if not (recipe.device_map or recipe.max_memory) and needed > (memory := psutil.virtual_memory().total):
        raise MaterializeError(
            f"the logit check needs the whole model in fp32, {format_size(needed)}, "
            f"and this machine has {format_size(memory)}",
            "train with RecordCallback, merge without --verify, serve the output, and run verify DIR --url URL",
        )
