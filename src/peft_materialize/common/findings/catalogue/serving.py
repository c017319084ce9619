"""Findings about what vLLM makes of a merge."""

from peft_materialize.common.findings.types import CatalogueEntry

KINDS: dict[str, CatalogueEntry] = {
    "serving-cast": CatalogueEntry(
        "wrong", "vLLM serves a narrower dtype, which loses the change", "start vLLM with the dtype of the merge"
    ),
    "vllm-cannot-load": CatalogueEntry(
        "doubt", "vLLM does not load this kind of quantized output", "drop --quantize, or load it with transformers"
    ),
    "cannot-serve": CatalogueEntry("wrong", "the installed vLLM does not load this quantized model", "drop --quantize"),
    "sampling-defaults-kept": CatalogueEntry(
        "doubt",
        "vLLM keeps the sampling defaults that it started with, and the checkpoint has others",
        "pass SamplingParams with each request",
    ),
    "server-differs": CatalogueEntry(
        "wrong",
        "the server's tokens or log-probabilities are not the trained model's",
        "check vLLM's flags, such as --dtype, and run verify --logits on the merged folder",
    ),
    "server-check-inconclusive": CatalogueEntry(
        "doubt",
        "the server could not be told from the trained model, nor shown to be it",
        "pass --prompts with text like the training data",
    ),
    "no-requests": CatalogueEntry(
        "wrong",
        "the command sent the server no request, so its scores come from elsewhere",
        "use {url} and {model} in the command, and turn off its cache",
    ),
}
