"""Findings about a merged or blended model."""

from peft_materialize.common.findings.types import CatalogueEntry

KINDS: dict[str, CatalogueEntry] = {
    "changes-nothing": CatalogueEntry(
        "wrong",
        "the adapter changes no weight, so the output is the base",
        "pass a checkpoint that was trained, or --scale 0 for the base itself",
    ),
    "change-lost": CatalogueEntry(
        "wrong",
        "the whole model, or its median tensor, keeps under 0.8 of its change",
        "use --dtype float32, and serve in that dtype",
    ),
    "base-differs": CatalogueEntry(
        "wrong",
        "the trainer's record shows other frozen weights than the base and the earlier stages give",
        "pass the base that the trainer had, and each stage that was merged into it as an earlier --adapter",
    ),
    "tokenizer-differs": CatalogueEntry(
        "wrong",
        "the output's tokenizer gives other tokens than the trainer's record",
        "save the run's tokenizer beside the adapter, with the embeddings if it has new tokens",
    ),
    "applied-twice": CatalogueEntry(
        "wrong",
        "the base or a later adapter already holds this adapter",
        "leave that adapter out, or pass the original base",
    ),
    "stage-missing": CatalogueEntry(
        "wrong",
        "the adapter was trained on a merge, one of whose stages cannot be added",
        "give that stage as an earlier --adapter, or pass its merge as --base",
    ),
    "token-ids-differ": CatalogueEntry(
        "wrong",
        "two stages, or two blended models, give one id to different tokens",
        "use checkpoints that share a tokenizer",
    ),
    "token-without-row": CatalogueEntry(
        "wrong",
        "the end token, or a token of the chat template, has no embedding row",
        "save the resized embeddings, with save_embedding_layers=True",
    ),
    "weights-missing": CatalogueEntry(
        "wrong",
        "the base lacks parameters, which a loader would start at random",
        "download the base again, or pass the one that was trained on",
    ),
    "unknown-variant": CatalogueEntry(
        "wrong",
        "the adapter's config turns on a variant that is not known here",
        "merge it with the fork of PEFT that trained it",
    ),
    "settings-lost": CatalogueEntry(
        "wrong",
        "the run had a setting that the output cannot have",
        "pass the base that the run started from",
    ),
    "dense-not-combined": CatalogueEntry(
        "wrong",
        "--scale or --combine cannot reach a trained sentence-transformers layer",
        "merge each checkpoint alone, at scale 1",
    ),
    "cannot-tokenize": CatalogueEntry(
        "wrong",
        "a model that is to be served or evaluated has no tokenizer",
        "pass a --base that has one",
    ),
    "blend-of-factors": CatalogueEntry(
        "wrong",
        "the files hold LoRA factors, whose average is not the models' average",
        "run materialize --base BASE --adapter A --adapter B --combine mean",
    ),
    "blend-of-quantized": CatalogueEntry(
        "wrong",
        "a quantized tensor in a lone file cannot be blended",
        "blend the two model folders, which are decoded first",
    ),
    "rounding-loss": CatalogueEntry(
        "doubt",
        "the rounding that was asked for lost much of the change",
        "drop --rounding",
    ),
    "rounding-noise": CatalogueEntry(
        "doubt",
        "FP8's rounding noise swamps the change, so the output may be no nearer to the trained model than the base is",
        "drop --quantize, or use --quantize keep on a quantized base",
    ),
    "trained-apart": CatalogueEntry(
        "doubt",
        "the record shows that an adapter was trained without the stages that are applied before it",
        "give that adapter alone, or join the changes with --combine",
    ),
    "tokenizer-unchecked": CatalogueEntry(
        "doubt",
        "the output's tokenizer could not be loaded, to compare it with the trainer's record",
        "install what it needs, or add --trust-remote-code",
    ),
    "head-tied": CatalogueEntry(
        "wrong",
        "vLLM always ties this head to the embedding, and ignores the trained one",
        "evaluate it with transformers, or train with ensure_weight_tying=True",
    ),
    "no-tokenizer": CatalogueEntry(
        "doubt",
        "a full model has no tokenizer, so the output has none",
        "pass a --base that has one",
    ),
    "unusable-tokens": CatalogueEntry(
        "doubt",
        "the tokenizer has more tokens than the model has rows",
        "if training resized the embeddings, save them with save_embedding_layers=True",
    ),
    "rows-without-tokens": CatalogueEntry(
        "doubt",
        "the run added embedding rows, and saved no tokenizer",
        "unless they are padding, save the run's tokenizer in the checkpoint",
    ),
    "unknown-field": CatalogueEntry(
        "doubt",
        "the adapter's config has a field that is not known here",
        "if it changes nothing, remove it",
    ),
    "settings-differ": CatalogueEntry(
        "doubt",
        "the run's config differs in a field that transformers does not know",
        "if it matters, set it in a copy of the base's config.json",
    ),
    "blend-keeps-a": CatalogueEntry(
        "doubt",
        "a tensor has another shape in B, or is no float, so A's is kept",
        "blend two checkpoints of one architecture and vocabulary",
    ),
    "blend-extras": CatalogueEntry(
        "doubt",
        "B has tensors or tokens that A's config and tokenizer lack",
        "give the models the other way round",
    ),
    "check-inconclusive": CatalogueEntry(
        "doubt",
        "the change is too small for the logit check to see",
        "pass --prompts with text like the training data",
    ),
    "folder-edited": CatalogueEntry(
        "doubt",
        "a config or tokenizer file was changed between the merge and `gguf`",
        "merge it again to export the trained model",
    ),
    "older-warning": CatalogueEntry(
        "doubt",
        "an older release stored this warning with the result",
        "run the command that made it again",
    ),
    "untrained": CatalogueEntry(
        "note",
        "a checkpoint of a sweep equals the base, as step 0 does",
        "read its row as the base's",
    ),
    "stage-added": CatalogueEntry(
        "note",
        "the adapter was trained on a merge, whose stages were applied first",
        "to merge without them, remove base_model_name_or_path from its config",
    ),
    "left-out": CatalogueEntry(
        "note",
        "--ignore-keys or --target-modules left tensors out",
        "drop the flag to merge them",
    ),
    "partial": CatalogueEntry(
        "note",
        "--allow-partial let an adapter pass that lacks targeted layers",
        "save the checkpoint again, whole",
    ),
    "baseline-differs": CatalogueEntry(
        "note",
        "the base is served with quantized activations or cache, and the output is not",
        "for a baseline to compare with, merge with --scale 0",
    ),
    "left-as-floats": CatalogueEntry(
        "note",
        "--quantize left weights as floats",
        "expect a larger output",
    ),
}
