"""Which layers transformers hands to bitsandbytes when it quantizes a model on loading."""

import re
from collections.abc import Sequence

from peft_materialize.common.errors import library_errors

from .layout import Layout


def quantized_parameters(layout: Layout, skipped: Sequence[str] | None) -> list[str]:
    """`skipped` takes the place of the usual exceptions, such as the head."""
    patterns = [*(layout.usually_unquantized if skipped is None else skipped), *layout.kept_in_fp32]

    def is_skipped(name: str) -> bool:
        return any(name.endswith(pattern) or re.match(rf"(?:{pattern})(?:(?<=\.)|\.|$)", name) for pattern in patterns)

    with library_errors("the run's llm_int8_skip_modules cannot be read", "correct that list"):
        return [f"{name}.weight" for name in layout.plain_linear if not is_skipped(name)]
