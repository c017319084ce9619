"""Findings about a merged or blended model."""

from ..types import Kind

KINDS: dict[str, Kind] = {
    "older-warning": Kind(
        "doubt", "an older release stored this warning with the result", "run the command that made it again"
    ),
    "changes-nothing": Kind(
        "wrong",
        "the adapter changes no weight, so the output is the base",
        "pass a checkpoint that was trained, or --scale 0 for the base itself",
    ),
    "untrained": Kind("note", "a checkpoint of a sweep equals the base, as step 0 does", "read its row as the base"),
    "rounding-loss": Kind("doubt", "the rounding that was asked for lost much of the change", "drop --rounding"),
    "head-tied": Kind(
        "doubt", "vLLM always ties this head, and would ignore the trained one", "load the output with transformers"
    ),
}
