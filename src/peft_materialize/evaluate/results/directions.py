"""Whether a metric is better when it is lower or when it is higher."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.text import json_bytes, read_object
from peft_materialize.common.options.declaration import option
from peft_materialize.common.options.parsers import Several, parse_text

_STORED = ".directions.json"
_LOWER = re.compile(
    r"(?<!g)loss(?!less)|perplexity|bits_per_byte|latency|toxicity|brier"
    r"|(?<![a-z])(errors?|ppl|wer|cer|ter|nll|mse|mae|rmse|kl|kld|bpb|ece)(?![a-z])"
)
_HIGHER = re.compile(
    r"accuracy|bleu|rouge|(?<![a-z])(acc|score|rewards?|f1|em|match|correct|pass(ed)?|chrf|precision|recall|auc|auroc"
    r"|win|winrate|success|solved|ndcg|mrr|mcc|pearson|spearman)(?![a-z])"
)


def lower_by_name(metric: str) -> bool | None:
    """None for a name that does not tell. The part after the last slash counts first, since a task's name precedes."""
    for part in (metric.lower().rpartition("/")[2], metric.lower()):
        if lower := list(_LOWER.finditer(part)):
            # reward_model_loss is a loss, and so is toxicity_score. toxicity_f1 and loss_correct could be either.
            return None if _HIGHER.search(part[lower[-1].end() :].replace("score", "")) else True
        if _HIGHER.search(part):
            return False
    return None


def spellings(metric: str) -> list[str]:
    """The names that stand for a metric, the most exact first: `task/acc,strict`, `task/acc`, `acc,strict`, `acc`."""
    parts = metric.split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    return [spelling for tail in tails for spelling in (tail, tail.partition(",")[0])]


@dataclass(frozen=True)
class Directions:
    lower_is_better: tuple[str, ...] = option((), Several(parse_text), "a metric that should be low", "NAME")
    higher_is_better: tuple[str, ...] = option((), Several(parse_text), "a metric that should be high", "NAME")

    def __post_init__(self) -> None:
        if both := set(self.lower_is_better) & set(self.higher_is_better):
            raise MaterializeError(f"{min(both)} is given as better when lower and when higher", "keep one")

    @property
    def _lower(self) -> dict[str, bool]:
        return dict.fromkeys(self.lower_is_better, True) | dict.fromkeys(self.higher_is_better, False)

    def is_lower(self, metric: str) -> bool | None:
        return next((self._lower[name] for name in spellings(metric) if name in self._lower), None)

    def unknown_among(self, metrics: Collection[str]) -> list[str]:
        known = {name for metric in metrics for name in spellings(metric)}
        return [name for name in self._lower if name not in known]


def read_directions(results: Path) -> Directions:
    """What the sweeps of this folder were told."""
    if not (path := results / _STORED).is_file():
        return Directions()
    with library_errors(f"{path} is damaged", "delete it"):
        return msgspec.convert(read_object(path), Directions)


def store_directions(results: Path, new: Directions) -> None:
    old = read_directions(results)
    lower = {*old.lower_is_better, *new.lower_is_better} - {*new.higher_is_better}
    higher = {*old.higher_is_better, *new.higher_is_better} - lower
    if (merged := Directions(tuple(sorted(lower)), tuple(sorted(higher)))) != old:
        replace_file(results / _STORED, json_bytes(msgspec.to_builtins(merged)))
