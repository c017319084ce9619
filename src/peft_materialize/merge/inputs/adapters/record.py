"""materialize_record.json: what the model in the trainer's memory was, and what it computed."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.text import INDEX_LIMIT

RECORD = "materialize_record.json"
UNSAVED_WEIGHTS = "materialize_weights.safetensors"  # trained, and not in PEFT's own file
PENDING = "materialize_record.pending"  # in a run's folder while it trains. Holds the last step that has had its turn
_MAX_TOKENS = 256
_PATIENCE_SECONDS = 1800  # a trainer that was killed leaves its mark behind


class Sample(Struct):
    """One prompt. Each position lists a few token ids, with their log-probabilities with the adapter on and off."""

    text: str | None  # None if the tokens were drawn, and not made from a text
    tokens: list[int]
    ids: list[list[int]]
    on: list[list[float]]
    off: list[list[float]]


class Fingerprint(Struct, omit_defaults=True):
    """A few short runs of a weight's values, each inside one row."""

    shape: list[int]
    starts: list[int]  # in the flattened weight
    values: bytes  # little-endian fp32, one run after another
    at_start: bytes = b""  # the same when training began, if they were others
    is_trained: bool = False


class TrainerRecord(Struct, tag_field="schema", tag="materialize_record_v1"):
    config: dict[str, Any]
    quantization: dict[str, Any] | None
    precision: str  # of the trainer's arithmetic: float32, float16, bfloat16 or int8
    samples: list[Sample]
    architecture: str = ""  # the live model's class, which its config does not show
    fingerprints: dict[str, Fingerprint] = {}  # by the names of the model that PEFT wrapped


def read_trainer_record(file: InputFile) -> TrainerRecord:
    try:
        return msgspec.convert(file.read_object(INDEX_LIMIT), TrainerRecord)
    except msgspec.ValidationError as error:
        raise MaterializeError(f"{file.label} is damaged, or from a later release: {error}", "delete it") from error


def encode(tokenizer: Any, text: str, size: int) -> list[int]:
    """A prompt's tokens, as a record holds them. `size` is the embedding's."""
    return [token for token in tokenizer(text)["input_ids"][:_MAX_TOKENS] if token < size]


def record_is_coming(checkpoint: Path) -> bool:
    """Trainer finishes a checkpoint before it calls the callback, so one that looks whole may still get a record."""
    with suppress(OSError, ValueError):
        step, done = int(checkpoint.name.removeprefix("checkpoint-")), int((checkpoint.parent / PENDING).read_text())
        is_recent = time.time() - checkpoint.stat().st_mtime < _PATIENCE_SECONDS
        return step > done and is_recent and not (checkpoint / RECORD).exists()
    return False
