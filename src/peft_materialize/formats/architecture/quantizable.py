"""Which layers transformers hands to bitsandbytes when it quantizes a model on loading."""

import re
from collections.abc import Sequence

from peft_materialize.common.errors import library_errors

from .layout import Layout


def quantized_parameters(layout: Layout, skipped: Sequence[str] | None) -> list[str]:
    """Return the names of the weights that bitsandbytes quantizes.

    `skipped` is the run's `llm_int8_skip_modules`. If it is given, it replaces the usual exceptions, such as the head.
    """
    if skipped is None:
        skipped = layout.usually_unquantized
    patterns = [*skipped, *layout.kept_in_fp32]

    def is_skipped(name: str) -> bool:
        return any(name.endswith(pattern) or re.match(rf"(?:{pattern})(?:(?<=\.)|\.|$)", name) for pattern in patterns)

    with library_errors("the run's llm_int8_skip_modules cannot be read", "correct that list"):
        return [f"{name}.weight" for name in layout.plain_linear if not is_skipped(name)]
