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
    """Return the model's type, or that of the language model inside it, if vLLM always ties its head. Else None."""
    for settings in (config, text_settings(config)):
        model_type = str(settings.get("model_type"))
        if model_type in ALWAYS_TIED:
            return model_type
    return None
