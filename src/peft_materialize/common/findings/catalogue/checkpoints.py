"""Findings about what a checkpoint or a base holds, and where it came from."""

from peft_materialize.common.findings.types import CatalogueEntry

KINDS: dict[str, CatalogueEntry] = {
    "weights-left-out": CatalogueEntry(
        "wrong",
        "a file of trained weights beside the adapter does not fit the model, or is damaged",
        "pass the base that it was trained on. If the file is no part of the model, pass --ignore-file",
    ),
    "weights-unknown": CatalogueEntry(
        "wrong",
        "a file beside the adapter has tensors that may be the model's, and no trainer gives trained weights its name",
        "pass --extra-weights to merge it, or --ignore-file if it is no part of the model",
    ),
    "tokenizer-unknown": CatalogueEntry(
        "wrong",
        "a tokenizer, template or processor lies next to the checkpoint, and nothing shows whether it is this run's",
        "pass --tokenizer with the folder of the one that it was trained with",
    ),
    "equals-base": CatalogueEntry(
        "wrong",
        "a full fine-tune has the base's own weights",
        "pass the trained checkpoint. If an adapter was trained, pass that as --adapter",
    ),
    "prompt-lost": CatalogueEntry(
        "wrong",
        "the run had a system prompt or turned thinking off, and the chat template cannot do that",
        "put a chat_template.jinja that can into the checkpoint",
    ),
    "revision-differs": CatalogueEntry(
        "wrong",
        "the adapter pins a revision, and the base is one with other weights",
        "leave --base out to use that revision",
    ),
    "quantization-differs": CatalogueEntry(
        "wrong",
        "the run quantized its base in a way that the merge does not repeat",
        "pass the base as the trainer saw it",
    ),
    "quantization-unknown": CatalogueEntry(
        "wrong",
        "the files show a quantized base, and not its kind",
        "pass --base-quantization with the run's kind, such as nf4, or with none",
    ),
    "arguments-lost": CatalogueEntry(
        "wrong",
        "the run's arguments changed the tokenizer, the processor or the config in a way that cannot be repeated",
        "save the run's tokenizer and config.json in the checkpoint",
    ),
    "download-incomplete": CatalogueEntry(
        "wrong",
        "the Hub is out of reach, and the downloaded copy lacks a file",
        "merge once with the Hub in reach",
    ),
    "prompt-differs": CatalogueEntry(
        "wrong",
        "the run formatted its samples in a way that the output's chat template does not",
        "put the run's chat_template.jinja into the checkpoint, or pass --tokenizer with the one that is to be served",
    ),
    "no-chat-template": CatalogueEntry(
        "doubt",
        "a template in the trainer's own code formatted the samples, and the model has none",
        "give the evaluation that prompt, or put the run's chat_template.jinja into the checkpoint",
    ),
    "weights-not-saved": CatalogueEntry(
        "wrong",
        "the run saved weights beside its last adapter, and none in this checkpoint",
        "merge the run's own folder, or save those weights in each checkpoint",
    ),
    "maybe-quantized": CatalogueEntry(
        "doubt",
        "the run may have quantized its base",
        "pass --base-quantization with the run's kind, such as nf4, or with none",
    ),
    "revision-unknown": CatalogueEntry(
        "doubt",
        "the adapter pins a revision, and the base is not known to be it",
        "leave --base out to use that revision",
    ),
    "unused-files": CatalogueEntry(
        "doubt",
        "a checkpoint holds files that the merge does not use",
        "if they are no part of the model, pass --ignore-file",
    ),
    "base-extras": CatalogueEntry(
        "doubt",
        "weights beside the base's own were not copied",
        "copy them into the output if the model needs them",
    ),
    "unreadable-settings": CatalogueEntry(
        "wrong",
        "the run's config or record could not be read",
        "restore the file, or pass --ignore-file",
    ),
    "tokenizer-above": CatalogueEntry(
        "doubt",
        "a tokenizer, template or processor lies near the checkpoint, and may or may not be its own",
        "pass --tokenizer with the folder of the one that it was trained with",
    ),
    "head-unsaved": CatalogueEntry(
        "doubt",
        "the adapter names a classifier's task, and has no such head",
        "train with that head in modules_to_save, or pass the model that has it as --base",
    ),
    "head-ambiguous": CatalogueEntry(
        "wrong",
        "the adapter names no task, and its head fits several",
        "give adapter_config.json a task_type, such as SEQ_CLS",
    ),
    "value-head": CatalogueEntry(
        "doubt",
        "a trained value head has no place in the output",
        "use the output only as a language model",
    ),
    "download-unchecked": CatalogueEntry(
        "doubt",
        "the Hub is out of reach, and the downloaded copy may lack files",
        "merge once with the Hub in reach",
    ),
    "quantization-overridden": CatalogueEntry(
        "note",
        "--base-quantization overrode what the run's files state",
        "drop the flag to follow the run",
    ),
    "stop-token-added": CatalogueEntry(
        "note",
        "the chat template ends an answer in a special token that was no stop token, and now is one",
        "to choose the stop tokens yourself, list that one among them in the checkpoint's generation_config.json",
    ),
    "pad-token-replaced": CatalogueEntry(
        "note",
        "the run added a pad token and saved no row for it, so the output pads with another token",
        "to keep it, save the resized embeddings with the adapter",
    ),
    "names-mended": CatalogueEntry(
        "note",
        "tensors had misspelt names or a wrapper's, and matched the model's in only one way",
        "to be rid of this note, save the model again with a current transformers",
    ),
    "left-behind": CatalogueEntry(
        "note",
        "a model's folder has logs, data or other files that no loader reads, and they are not copied",
        "copy into the output any that you want there",
    ),
    "files-removed": CatalogueEntry(
        "note",
        "an older release had copied logs, data or a trainer's arguments into the output, and they were removed",
        "if one of them holds a secret that others could read there, change that secret",
    ),
    "step-zero": CatalogueEntry(
        "note",
        "a sweep's checkpoint of step 0 has the base's own weights",
        "leave it out with --steps",
    ),
    "hub-unreachable": CatalogueEntry(
        "note",
        "the Hub is out of reach, so the downloaded copy was used",
        "merge again later if the branch has moved",
    ),
}
