"""Which releases of vLLM can serve a merge. Merging and sweeps over folders need nothing of vLLM."""

from pathlib import Path

from peft_materialize.common.errors import MaterializeError

OLDEST_VLLM = "0.28"
RELOAD_PACKAGE = "model_executor/model_loader/reload"


def too_old(lacks: str) -> MaterializeError:
    """Return the error for a vLLM that `lacks` one of the hooks that we call."""
    return MaterializeError(
        f"this vLLM lacks a hook that materialize needs: {lacks}",
        f"install vLLM {OLDEST_VLLM} or newer, or merge into a folder and start vLLM on that",
    )


def check_reload_hooks(package: Path) -> None:
    """Raise unless the vLLM in this folder can reload weights as a swap needs. vLLM is not imported.

    It looks for the newest name that we use, since a fork or a build from source may have any version number.
    """
    layerwise = package / RELOAD_PACKAGE / "layerwise.py"
    if not layerwise.is_file() or b"is_deferred_attention_layer" not in layerwise.read_bytes():
        raise too_old("reloading weights layer by layer")
