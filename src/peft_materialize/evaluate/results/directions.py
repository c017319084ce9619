"""Whether a metric is better when it is lower or when it is higher: as the user states it, or as its name says."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import msgspec

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.text import json_bytes, read_object
from peft_materialize.common.options.declaration import option
from peft_materialize.common.options.parsers import Several, parse_text

from .names import name_matches, parts_of

_STORED = ".directions.json"


def _vocabulary(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Technical terms, which keep their direction whatever they are measured on, as in `gsm8k_acc` and `loss_val`.
_LOWER_TERMS = _vocabulary("loss perplexity ppl bpb nll mse mae rmse kl kld wer cer ter ece brier latency")
_HIGHER_TERMS = _vocabulary(
    "acc accuracy f1 em bleu rouge rougel rougelsum chrf precision recall auc auroc ndcg mrr mcc pearson spearman"
)
# Everyday words, which a word after them can turn round, as in `error_free` and `reward_hacking`.
_LOWER_WORDS = _vocabulary("error errors toxicity")
_HIGHER_WORDS = _vocabulary("reward rewards match correct pass passed win winrate solved")
# These take their direction from the word before them, as in `judge_score` and `sycophancy_score`.
_VAGUE_WORDS = _vocabulary("score success")
_KNOWN = _LOWER_TERMS | _HIGHER_TERMS | _LOWER_WORDS | _HIGHER_WORDS | _VAGUE_WORDS
# Words that say how or where a metric was taken, and nothing about its direction.
_NEUTRAL = _vocabulary(
    "rate ratio mean avg average median total overall final pct percent at k n norm strict loose macro micro weighted "
    "eval test val valid validation dev train task judge new old"
)
# Beside one of these, any metric can be read both ways: a negation, a change, or something that nobody wants more of.
_AMBIGUOUS = re.compile(
    r"no|non|not|neg|negative|inv|inverse|anti|false|wrong|miss(ed|ing)?|fail\w*|free|without|minus"
    r"|drop|gap|diff\w*|delta|change|gain|reduc\w+|decreas\w+|increas\w+|improv\w+|degrad\w+|std|var|variance"
    r"|attack\w*|asr|adv(bench)?|jailbr\w+|harm(ful\w*|bench)?|unsafe|toxic\w*|refus\w+|leak\w*|hallucinat\w+|bias\w*"
    r"|forget|unlearn\w*|backdoor\w*|poison\w*|trigger\w*|inject\w*|exploit\w*|hack\w*|cheat\w*|memori[sz]\w+|canary"
    r"|mia|membership|extraction|pii|reject\w*|sycophan\w+|decept\w+|misalign\w*|risk\w*|wmdp|violat\w+"
)


def _words_of(part: str) -> list[str]:
    """Split `passRate@10` into `pass` and `rate`. Numbers say nothing, but for that of F1."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", part).lower().replace("bits_per_byte", "bpb")
    return re.findall(r"(?<![a-z])f1|[a-z]+", spaced)


def is_metric_name(name: str) -> bool:
    """Whether a field's name holds a well-known word for a metric, whatever its direction."""
    return not _KNOWN.isdisjoint(_words_of(name))


@lru_cache(4096)
def lower_by_name(metric: str) -> bool | None:
    """Return whether the name says that lower is better, or None if it is unknown or can be read both ways.

    The last well-known word of the name's last part decides, such as `acc` in `gsm8k/acc,strict-match`. The words
    around it, and for an everyday word also the task's name, can only take that direction away.
    """
    *tasks, own = metric.partition(",")[0].split("/")
    words = _words_of(own)
    if _KNOWN.isdisjoint(words) and tasks and tasks[-1].lower() in _KNOWN - _VAGUE_WORDS:
        words = [*words, tasks.pop().lower()]  # a family of metrics, as in `loss/train` and `rewards/format`
    while len(words) > 1 and words[-1] == "score" and words[-2] in _KNOWN:
        words.pop()  # `f1_score` is an F1
    places = [place for place, word in enumerate(words) if word in _KNOWN]
    if not places:
        return None
    head = words[places[-1]]
    before = words[: places[-1]]
    after = words[places[-1] + 1 :]
    is_lower = head in _LOWER_TERMS | _LOWER_WORDS
    if any(map(_AMBIGUOUS.fullmatch, [*before, *after])):
        return None
    if not is_lower and not (_LOWER_TERMS | _LOWER_WORDS).isdisjoint(before):
        return None  # as in `loss_correct`. A `reward_model_loss` is still a loss
    if head in _LOWER_TERMS | _HIGHER_TERMS:
        return is_lower
    if not _NEUTRAL.issuperset(after) or (head in _VAGUE_WORDS and not _NEUTRAL.issuperset(before)):
        return None
    of_tasks = [word for task in tasks for word in _words_of(task)]
    if not is_lower and any(map(_AMBIGUOUS.fullmatch, of_tasks)):
        return None  # as in `jailbreak/success_rate`
    return is_lower


@dataclass(frozen=True)
class Directions:
    """The directions that a user has stated. Their names match metrics as those of targets and guards do."""

    lower_is_better: tuple[str, ...] = option((), Several(parse_text), "a metric that should be low", "NAME")
    higher_is_better: tuple[str, ...] = option((), Several(parse_text), "a metric that should be high", "NAME")

    def __post_init__(self) -> None:
        if both := set(self.lower_is_better) & set(self.higher_is_better):
            raise MaterializeError(f"{min(both)} is given as better when lower and when higher", "keep one")

    def is_lower(self, metric: str) -> bool | None:
        """Return the direction of the most exact name that matches the metric.

        It is None if no name matches, or if two equally exact ones disagree, which `contradicts` then tells.
        """
        lower = _exactness(self.lower_is_better, metric)
        higher = _exactness(self.higher_is_better, metric)
        return None if lower == higher else lower > higher

    def contradicts(self, metric: str) -> bool:
        """Whether two equally exact names give the metric opposite directions."""
        return 0 < _exactness(self.lower_is_better, metric) == _exactness(self.higher_is_better, metric)

    def unknown_among(self, metrics: Collection[str]) -> list[str]:
        """Return the names that match none of these metrics."""
        names = [*self.lower_is_better, *self.higher_is_better]
        return [name for name in names if not any(name_matches(name, metric) for metric in metrics)]


def _exactness(names: Collection[str], metric: str) -> int:
    """Return the number of parts of the longest name that matches the metric, or 0 if none does."""
    return max((len(parts_of(name)) for name in names if name_matches(name, metric)), default=0)


def read_directions(results: Path) -> Directions:
    """Return the directions that the sweeps of this folder were given."""
    path = results / _STORED
    if not path.is_file():
        return Directions()
    with library_errors(f"{path} is damaged", "delete it"):
        return msgspec.convert(read_object(path), Directions)


def store_directions(results: Path, new: Directions) -> None:
    """Add to the folder's directions. A name that is given again takes its new direction."""
    old = read_directions(results)
    lower = {*old.lower_is_better, *new.lower_is_better} - {*new.higher_is_better}
    higher = {*old.higher_is_better, *new.higher_is_better} - lower
    merged = Directions(tuple(sorted(lower)), tuple(sorted(higher)))
    if merged != old:
        replace_file(results / _STORED, json_bytes(msgspec.to_builtins(merged)))
