"""Families whose head vLLM always takes from the embedding, whatever the checkpoint and its config say.

vLLM has its own code for each family, so transformers cannot tell us. A test checks this list against the real vLLM.
"""

from typing import Any

from .configs import text_settings

ALWAYS_TIED = frozenset({
    "cohere", "cohere2", "cohere2_moe", "cohere_compass", "gemma2", "gemma3n", "gemma3n_text", "lfm2",
    "lfm2_moe", "whisper", "zamba2",
})  # fmt: skip


def always_tied_in_vllm(config: dict[str, Any]) -> str | None:
    """The model type that makes it so: the config's own, or that of the language model inside it."""
    types = (str(part.get("model_type")) for part in (config, text_settings(config)))
    return next((name for name in types if name in ALWAYS_TIED), None)
