"""materialize_record.json: what the model in the trainer's memory was, and what it computed."""

from typing import Any

import msgspec
from msgspec import Struct

from ..errors import MaterializeError
from ..storage.digests import InputFile
from ..storage.text import INDEX_LIMIT

RECORD = "materialize_record.json"


class Sample(Struct):
    """One prompt. Each position lists a few token ids, with their log-probabilities with the adapter on and off."""

    text: str | None  # None if the tokens were drawn, and not made from a text
    tokens: list[int]
    ids: list[list[int]]
    on: list[list[float]]
    off: list[list[float]]


class TrainerRecord(Struct, tag_field="schema", tag="materialize_record_v1"):
    config: dict[str, Any]
    quantization: dict[str, Any] | None
    precision: str  # of the trainer's arithmetic: float32, float16, bfloat16 or int8
    samples: list[Sample]
    architecture: str = ""  # the live model's class, which its config does not show


def read_trainer_record(file: InputFile) -> TrainerRecord:
    try:
        return msgspec.convert(file.read_object(INDEX_LIMIT), TrainerRecord)
    except msgspec.ValidationError as error:
        raise MaterializeError(f"{file.label} is damaged, or from a later release: {error}", "delete it") from error
