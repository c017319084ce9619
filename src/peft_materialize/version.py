"""Version numbers."""

__version__ = "0.1.0"

# Raise this when a release corrects a result: every older merge is then rebuilt.
MERGE_REVISION = 1
