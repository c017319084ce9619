"""Findings about an evaluation's scores, and about comparing them."""

from peft_materialize.common.findings.types import CatalogueEntry

# Worked out again whenever a row's score files are read.
OF_FILES: dict[str, CatalogueEntry] = {
    "scores-unreadable": CatalogueEntry(
        "wrong", "a score file is damaged, or its harness did not finish", "see the row's command.log, and sweep again"
    ),
    "wrong-items": CatalogueEntry(
        "wrong",
        "in a race, the command scored other items than it was given",
        "score the ids in {items}, and write each sample under its own id",
    ),
    "items-missing": CatalogueEntry(
        "wrong",
        "in a race, the command returned only some of the items that it was given",
        "write a sample for each id in {items}, with null for one that failed",
    ),
    "samples-cut-short": CatalogueEntry(
        "doubt",
        "a samples file has fewer lines than the harness says that it scored",
        "restore the file, or sweep with --redo",
    ),
    "metric-left-out": CatalogueEntry(
        "doubt", "a metric is NaN, infinite, text or a list, and has no column", "write it as a finite number"
    ),
    "samples-missing": CatalogueEntry(
        "doubt",
        "a row's missing, NaN or infinite samples count as the worst value that any row has",
        "find why they failed, and sweep with --redo",
    ),
    "samples-unused": CatalogueEntry(
        "doubt", "samples have no ids, or do not give the stated score", "write one line with an id for each sample"
    ),
    "task-repeated": CatalogueEntry(
        "doubt", "a harness ran one task twice, and the later run counts", "give each setting its own --evaluation"
    ),
    "items-ignored": CatalogueEntry(
        "doubt", "in a race, the command scored every item, which saves no time", "score only the ids in {items}"
    ),
    "field-ignored": CatalogueEntry(
        "note", "a list, a switch or a nested number was not taken for a metric", "if it is one, write it as a number"
    ),
    "tries-grouped": CatalogueEntry(
        "note", "samples with one id or one prompt count as one question", "if they differ, give each a question_id"
    ),
}

# Worked out again whenever rows are read together.
OF_ROWS: dict[str, CatalogueEntry] = {
    "no-score": CatalogueEntry(
        "wrong", "a row has no score, and others have", "have the command write its scores into {results}"
    ),
    "cached-answers": CatalogueEntry(
        "wrong",
        "different weights gave the very same losses, so a cache answered",
        "turn the harness's cache off, or keep it in {results}",
    ),
    "nothing-scored": CatalogueEntry(
        "doubt", "the command left no scores for any row", "have the command write its scores into {results}"
    ),
}

KINDS: dict[str, CatalogueEntry] = {
    **OF_FILES,
    **OF_ROWS,
    "bos-missing": CatalogueEntry(
        "wrong",
        "the harness sent prompts without the BOS token that the model's tokenizer or chat template adds",
        "in lm-eval's --model_args, set add_bos_token=True and a max_length that no prompt exceeds",
    ),
    "bos-twice": CatalogueEntry(
        "wrong",
        "the harness added a BOS token to prompts that had one",
        "with --apply_chat_template or a perplexity task, leave add_bos_token out of lm-eval's --model_args",
    ),
    "prompts-cut": CatalogueEntry(
        "doubt",
        "the harness cut its longest prompts from the left, as it must for the perplexity of a long text",
        "raise max_length in lm-eval's --model_args",
    ),
    "checkpoint-changed": CatalogueEntry(
        "wrong", "a checkpoint now holds other weights than were scored", "sweep again"
    ),
    "row-unscored": CatalogueEntry("doubt", "a row failed, was skipped or has not finished", "sweep again"),
    "checkpoint-missed": CatalogueEntry(
        "doubt",
        "a checkpoint was incomplete, or was deleted before a sweep could take it",
        "keep --watch running, or raise the trainer's save_total_limit",
    ),
    "checkpoint-waiting": CatalogueEntry(
        "doubt", "a deleted checkpoint waits in .secured/, and has no score", "run the sweep again with --watch"
    ),
    "pick-gone": CatalogueEntry(
        "doubt", "the picked checkpoint is not at its path", "restore it, or sweep it where it now lies"
    ),
    "pick-needs-flags": CatalogueEntry(
        "wrong",
        "--pick would print a path, and the pick won with a scale or merge flags that its rivals did not have",
        "run the command that --json gives as pick.command",
    ),
    "not-paired": CatalogueEntry(
        "doubt",
        "two rows have other samples, so only large differences show",
        "give every checkpoint the same ids and prompts",
    ),
    "guard-untested": CatalogueEntry(
        "doubt",
        "a guard's noise is unknown, so the pick may have dropped by more than the default margin",
        "write samples, or give a margin, as in --guard METRIC=0.02",
    ),
    "guard-inconclusive": CatalogueEntry(
        "doubt",
        "the pick has not failed a guard, but the data still allow a drop over the margin",
        "score the guard on more items, or give a wider margin, as in --guard METRIC=0.1",
    ),
    "answers-lost": CatalogueEntry(
        "doubt",
        "rows differ enough in their empty and cut-off answers to change the pick",
        "raise the harness's token limit, as with lm-eval's --gen_kwargs max_gen_toks=4096, and sweep again",
    ),
    "unscored": CatalogueEntry(
        "wrong",
        "ship was to make a smaller model, and had no evaluation to score it with",
        "pass the sweep's --config, or its command after --",
    ),
    "other-evaluation": CatalogueEntry(
        "wrong",
        "ship was given another evaluation than the one that scored the checkpoint",
        "give the sweep's own, or pass --keep-scores if the difference changes no score",
    ),
    "conversion-incomplete": CatalogueEntry(
        "wrong",
        "the model that --convert wrote lacks some of the merge's modules",
        "have the command load and save the whole model",
    ),
    "gain-lost": CatalogueEntry(
        "wrong",
        "the smaller model is no longer shown to beat the base",
        "calibrate on more of your training data, keep more bits, or ship at full size",
    ),
    "guard-failed": CatalogueEntry(
        "wrong",
        "the smaller model fails a guard",
        "calibrate on data of the guard's kind too, keep more bits, or ship at full size",
    ),
    "chosen-by-hand": CatalogueEntry(
        "doubt",
        "the row that --checkpoint names fails a guard, or is not shown to beat the base",
        "drop --checkpoint to ship the pick",
    ),
    "mixed-rows": CatalogueEntry(
        "doubt", "the compared rows differ in command, base or merge options", "sweep them with the same ones"
    ),
    "row-outdated": CatalogueEntry(
        "note", "a row is of an earlier command, task or base, and does not compete", "sweep it again"
    ),
    "mixed-runs": CatalogueEntry(
        "note", "the rows come from separate sweeps of different runs", "give --checkpoints once for each run"
    ),
    "other-base": CatalogueEntry(
        "note", "the base row had another base, first stage or merge options", "sweep with --include-base"
    ),
    "unknown-direction": CatalogueEntry(
        "note", "a direction was given for a metric that no row has", "check its spelling"
    ),
}
