"""A callback that lets the trainer itself say what it trained.

Trainer(..., callbacks=[RecordCallback()])
"""

from .callback import RecordCallback

__all__ = ["RecordCallback"]
