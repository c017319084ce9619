"""The trainer's own losses. They are kept with the results, since the checkpoint may be deleted."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.text import INDEX_LIMIT, read_object
from peft_materialize.common.locations.location import LocalFolder, Location
from peft_materialize.common.options.places import Place

Curves = dict[str, list[tuple[int, float]]]  # by name, (step, loss)
_KEPT = "trainer_losses.json"
_LOSS = re.compile(r"loss|eval_(.*_)?loss")
_MOST_POINTS = 300


def _from_trainer(checkpoint: Location) -> Curves:
    curves: Curves = defaultdict(list)
    with suppress(OSError, MaterializeError, msgspec.ValidationError):  # other trainers write none
        state = checkpoint.open("trainer_state.json").read_object(INDEX_LIMIT)
        for entry in msgspec.convert(state.get("log_history"), list[dict[str, Any]]):
            for name in filter(_LOSS.fullmatch, entry):
                if type(entry.get("step")) is int and type(entry[name]) in (int, float) and math.isfinite(entry[name]):
                    curves[name].append((entry["step"], entry[name]))
    # Thinned from the end, so that the latest point stays.
    return {name: points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1] for name, points in curves.items()}


def keep_losses(checkpoint: Location, folder: Path) -> None:
    if curves := _from_trainer(checkpoint):
        replace_file(folder / _KEPT, msgspec.json.encode(curves))


def read_losses(checkpoint: Place, folder: Path) -> Curves:
    try:
        return msgspec.convert(read_object(folder / _KEPT), Curves)
    except FileNotFoundError:  # an older release kept none
        return _from_trainer(LocalFolder(checkpoint)) if isinstance(checkpoint, Path) else {}
