"""materialize_record.json: what the model in the trainer's memory was, and what it computed."""

import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.text import INDEX_LIMIT

RECORD = "materialize_record.json"
UNSAVED_WEIGHTS = "materialize_weights.safetensors"  # weights that were trained, and are not in PEFT's own file
PENDING = "materialize_record.pending"  # lies in a run's folder while it trains, and holds the last recorded step
_MAX_TOKENS = 256
_PATIENCE_SECONDS = 1800  # a trainer that was killed leaves its pending marker behind


class Sample(Struct):
    """One prompt. Each position lists a few token ids, with their log-probabilities with the adapter on and off.

    The last three lists are empty if it was not safe to run the model.
    """

    text: str | None  # None if the tokens were drawn at random, and not made from a text
    tokens: list[int]
    ids: list[list[int]]
    on: list[list[float]]
    off: list[list[float]]


class Fingerprint(Struct, omit_defaults=True):
    """A few short runs of a weight's values, each inside one row."""

    shape: list[int]
    starts: list[int]  # of each run, in the flattened weight
    values: bytes  # little-endian fp32, one run after another
    at_start: bytes = b""  # the same runs when training began, if they had other values then
    is_trained: bool = False


class TrainerRecord(Struct, tag_field="schema", tag="materialize_record_v1"):
    """The contents of the record's file."""

    config: dict[str, Any]
    quantization: dict[str, Any] | None
    precision: str  # of the trainer's arithmetic: float32, float16, bfloat16 or int8
    samples: list[Sample]
    architecture: str = ""  # the live model's class, which its config does not show
    fingerprints: dict[str, Fingerprint] = {}  # by the names of the model that PEFT wrapped

    @property
    def has_logits(self) -> bool:
        """Whether the trainer ran its model on the samples, so that a logit check can compare with them."""
        return any(sample.ids for sample in self.samples)


def read_trainer_record(file: InputFile) -> TrainerRecord:
    """Parse a record's file."""
    try:
        return msgspec.convert(file.read_object(INDEX_LIMIT), TrainerRecord)
    except msgspec.ValidationError as error:
        raise MaterializeError(f"{file.label} is damaged, or from a later release: {error}", "delete it") from error


def encode(tokenizer: Any, text: str, size: int) -> list[int]:
    """Return a prompt's tokens as a record holds them. Ids beyond the embedding's `size` are left out."""
    tokens = tokenizer(text)["input_ids"][:_MAX_TOKENS]
    return [token for token in tokens if token < size]


def record_is_coming(checkpoint: Path) -> bool:
    """Return whether the callback has yet to write this checkpoint's record.

    Trainer finishes a checkpoint before it calls the callback, so one that looks whole may still get a record.
    """
    try:
        step = int(checkpoint.name.removeprefix("checkpoint-"))
        last_recorded_step = int((checkpoint.parent / PENDING).read_text())
        is_recent = time.time() - checkpoint.stat().st_mtime < _PATIENCE_SECONDS
        return step > last_recorded_step and is_recent and not (checkpoint / RECORD).exists()
    except (OSError, ValueError):
        return False
