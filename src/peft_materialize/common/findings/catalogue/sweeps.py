"""Findings about whether a sweep's scores are those of today's task."""

from peft_materialize.common.findings.types import CatalogueEntry

KINDS: dict[str, CatalogueEntry] = {
    "task-changed": CatalogueEntry(
        "wrong",
        "an input of the scores has changed since they were made. It is only a doubt where nothing is picked",
        "sweep again. If the change affects no score, give the sweep --keep-scores, or --ignore-changes with that path",
    ),
    "other-questions": CatalogueEntry(
        "wrong",
        "a row was asked other questions than the newest one, or ran another version of the task",
        "sweep again, with a fixed seed if the task draws its questions",
    ),
    "harness-changed": CatalogueEntry(
        "doubt", "rows were scored by another version of their harness", "sweep with --redo, or install that version"
    ),
    "input-unexplained": CatalogueEntry(
        "doubt",
        "an input changed while a row was evaluated, and it is unknown whether the command or the user did that",
        "if no score depends on the file, pass it to --ignore-changes",
    ),
    "inputs-elsewhere": CatalogueEntry(
        "note", "the task's files are not on this machine, and were not checked", "compare where the sweep ran"
    ),
    "path-untracked": CatalogueEntry(
        "note",
        "the command names a path whose changes are not noticed, such as the current folder or a hidden one",
        "name the files that scores depend on with --depends",
    ),
}
