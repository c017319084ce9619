"""A callback that lets the trainer itself say what it trained: `Trainer(..., callbacks=[RecordCallback()])`.

Start with `callback.py`. `weights.py` takes the fingerprints, from the shards that `shards.py` finds and `ranks.py`
sends to the process that saves. `outputs.py` runs the model, where `safety.py` allows it.
"""

from .callback import RecordCallback

__all__ = ["RecordCallback"]
