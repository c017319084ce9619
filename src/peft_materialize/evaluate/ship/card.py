"""README.md: the model card, which says in words what evaluation.json holds, and nothing else."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from peft_materialize.evaluate.results.digits import with_error
from peft_materialize.evaluate.results.names import listed
from peft_materialize.merge.outputs.model_card import EVALUATION, code_span, one_line

from .gain import GainKept
from .models import Origin

Json = dict[str, Any]
_METHODS = {"fp8": "quantized to FP8", "convert": "converted by another tool"}


def model_card(evaluation: Json, origin: Origin) -> bytes:
    """Return the card. Each name is a code span, so that no user's text is read as Markdown or HTML."""
    title = f"{origin.name.rpartition('/')[2]}-{evaluation['checkpoint']['name']}"
    paragraphs = [
        f"# {code_span(title)}",
        *_introduction(evaluation),
        *_scores(evaluation),
        *_guards(evaluation),
        *_choice(evaluation),
        *_provenance(evaluation),
    ]
    metadata = _metadata(evaluation, origin, one_line(title))
    card = ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n" + "\n\n".join(paragraphs) + "\n")
    return str(card).encode(errors="replace")


def _metadata(evaluation: Json, origin: Origin, title: str) -> ModelCardData:
    """Return what the Hub shows: the base, the licence and the scores of the very files."""
    results = []
    for entry in evaluation["scores"]:
        if entry["shipped"] and not entry["is_subtask"]:
            task, _, metric = one_line(entry["metric"]).rpartition("/")
            results.append(
                EvalResult(
                    task_type=origin.pipeline_tag,
                    dataset_type=task or "unnamed",
                    dataset_name=task or "unnamed",
                    metric_type=metric,
                    metric_value=entry["shipped"]["value"],
                )
            )
    relation = {"base_model": origin.hub_id, "base_model_relation": "finetune"} if origin.hub_id else {}
    fields: Json = relation | origin.licence
    return ModelCardData(
        **fields,
        library_name="transformers",
        pipeline_tag=origin.pipeline_tag,
        tags=["peft-materialize"],
        model_name=title if results else None,
        eval_results=results or None,
    )


def _introduction(evaluation: Json) -> Iterator[str]:
    checkpoint = evaluation["checkpoint"]
    smaller = evaluation["smaller"]
    text = f"A fine-tune of {code_span(evaluation['base']['name'])}: the checkpoint {code_span(checkpoint['name'])}"
    if str(checkpoint["step"]) in checkpoint["name"]:  # a sweep numbers a folder such as `final` only to sort it
        text += f" (step {checkpoint['step']})"
    if checkpoint["scale"]:
        text += f", at scale {checkpoint['scale']:g}"
    if smaller:
        text += f", {_METHODS[smaller['method']]}"
    yield f"{text}. The base's licence applies."
    if not evaluation["is_pick"]:
        picked = code_span(evaluation["pick"]) if evaluation["pick"] else "none"
        yield f"**This checkpoint was chosen by hand. It is not the evaluation's pick, which was {picked}.**"
    if smaller and not smaller["scored"]:
        yield "**These files were not scored.** The scores below are the checkpoint's, at full size."
    elif smaller and smaller["gain_kept"]:
        kept = GainKept(**smaller["gain_kept"])
        yield f"These files keep {kept} of the checkpoint's gain over the base on {code_span(evaluation['target'])}."


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _cell(score: Json | None) -> str:
    return with_error(_number(score["value"]), score["stderr"]) if score else "-"


def _named(entry: Json) -> str:
    directions = {True: " ↓", False: " ↑", None: ""}
    return code_span(entry["metric"]) + directions[entry["lower_is_better"]]


def _scores(evaluation: Json) -> Iterator[str]:
    columns = {"Base": "base", "This model": "shipped"}
    if evaluation["smaller"]:
        columns = {"Base": "base", "Full size": "checkpoint", "This model": "shipped"}
    shown = [entry for entry in evaluation["scores"] if not entry["is_subtask"] or entry["vs_base"] == "worse"]
    lines = []
    for entry in shown:
        scores = [_cell(entry[key]) for key in columns.values()]
        lines.append([_named(entry), *scores, str(entry["checkpoint"]["n"] or "-"), entry["vs_base"] or "-"])
    yield "## Scores"
    yield _table(["Metric", *columns, "Items", "Against the base"], lines)
    text = 'An arrow gives the better direction, and ± one standard error. "Tied" means that the data cannot tell.'
    hidden = len(evaluation["scores"]) - len(shown)
    yield f"{text} `{EVALUATION}` has {hidden} more subtasks." if hidden else text


def _guards(evaluation: Json) -> Iterator[str]:
    smaller = evaluation["smaller"]
    guards = smaller["guards"] if smaller and smaller["scored"] else evaluation["guards"]
    if not guards:
        return
    lines = [
        [_named(guard), guard["result"], *(_number(guard[key]) for key in ("base_value", "value", "margin"))]
        for guard in guards
    ]
    whose = "Full size" if smaller and not smaller["scored"] else "This model"
    yield "## Guards"
    yield "These were not to drop from the base by more than the margin. Inconclusive means too few items to be sure."
    yield _table(["Metric", "Result", "Base", whose, "Margin"], lines)


def _choice(evaluation: Json) -> Iterator[str]:
    count = evaluation["checkpoints_compared"]
    target = code_span(evaluation["target"])
    sentences = [
        f"{count} checkpoints were compared on {target}." if count > 1 else f"It was scored on {target} alone."
    ]
    if evaluation["excluded"]:
        sentences.append(f"A guard excluded {listed([code_span(name) for name in evaluation['excluded']])}.")
    if evaluation["ties"]:
        names = listed([code_span(tie["name"]) for tie in evaluation["ties"]], 20)
        sentences.append(f"The pick is tied with {names}.")
    if not evaluation["beats_base"]:
        sentences.append("This checkpoint is not shown to beat the base.")
    yield "## How it was chosen"
    yield " ".join(sentences)
    yield (
        "The best of many scores is a little too high, since luck on these items helped to choose it. "
        "Measure it on fresh data before you quote it."
    )
    if evaluation["findings"]:
        yield f"It was shipped with these warnings: {', '.join(map(code_span, evaluation['findings']))}."


def _provenance(evaluation: Json) -> Iterator[str]:
    base = evaluation["base"]
    hashes = evaluation["hashes"]
    harnesses = [code_span(f"{name} {version}") for name, version in evaluation["harnesses"].items()]
    facts = {
        "Base": " at ".join(code_span(text) for text in (base["name"], base["commit"]) if text),
        "Evaluated": evaluation["evaluated"],
        "Harness": ", ".join(harnesses),
        "sha256 of the checkpoint's weights": hashes["adapter_sha256"] and code_span(hashes["adapter_sha256"]),
        "Key of the merge that was scored": code_span(hashes["scored_merge"]),
    }
    yield "## Provenance"
    yield "\n".join(f"- {name}: {value}" for name, value in facts.items() if value)
    yield f"`{EVALUATION}` has these figures in full, and `merge_manifest.json` the sha256 of every input and file."
