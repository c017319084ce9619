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

Curves = dict[str, list[tuple[int, float | None]]]  # by name, (step, loss). None: it turned NaN or infinite there
_KEPT = "trainer_losses.json"
_LOSS = re.compile(r"loss|eval_(.*_)?loss")
_MOST_POINTS = 300
_MOST_GAPS = 20


def _from_trainer(checkpoint: Location) -> Curves:
    curves: Curves = defaultdict(list)
    with suppress(OSError, MaterializeError, msgspec.ValidationError):  # other trainers write none
        state = checkpoint.open("trainer_state.json").read_object(INDEX_LIMIT)
        for entry in msgspec.convert(state.get("log_history"), list[dict[str, Any]]):
            for name in filter(_LOSS.fullmatch, entry):
                loss = entry[name]
                points = curves[name]
                if type(entry.get("step")) is not int or type(loss) not in (int, float):
                    continue
                if math.isfinite(loss):
                    points.append((entry["step"], loss))
                elif not points or points[-1][1] is not None:  # only the first step of each such stretch
                    points.append((entry["step"], None))
    return {name: _thinned(points) for name, points in curves.items() if points}


def _thinned(points: list[tuple[int, float | None]]) -> list[tuple[int, float | None]]:
    """Keep evenly spaced points, counted from the latest, and the first few at which the loss was lost."""
    stride = math.ceil(len(points) / _MOST_POINTS)
    gaps = [place for place, (_, loss) in enumerate(points) if loss is None]
    kept = {*range(len(points) - 1, -1, -stride), *gaps[:_MOST_GAPS]}
    return [points[place] for place in sorted(kept)]


def keep_losses(checkpoint: Location, folder: Path) -> None:
    """Store the checkpoint's curves in its row's folder."""
    if curves := _from_trainer(checkpoint):
        replace_file(folder / _KEPT, msgspec.json.encode(curves))


def read_losses(checkpoint: Place, folder: Path) -> Curves:
    """Return the curves that a row's folder keeps."""
    try:
        return msgspec.convert(read_object(folder / _KEPT), Curves)
    except FileNotFoundError:  # an older release kept none
        return _from_trainer(LocalFolder(checkpoint)) if isinstance(checkpoint, Path) else {}
