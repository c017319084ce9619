"""Findings about what vLLM makes of a merge."""

from ..types import Kind

KINDS: dict[str, Kind] = {
    "serving-cast": Kind(
        "wrong", "vLLM serves a narrower dtype, which loses the change", "start vLLM with the dtype of the merge"
    ),
    "server-check-inconclusive": Kind(
        "doubt", "the change is within the noise of the server", "pass --prompts with text like the training data"
    ),
}
