"""Which releases of vLLM will do."""

from peft_materialize.common.errors import MaterializeError


def too_old(lacks: str) -> MaterializeError:
    return MaterializeError(
        f"this vLLM lacks a hook that materialize needs: {lacks}",
        "install vLLM 0.32 or newer, or merge into a folder and start vLLM on that",
    )
