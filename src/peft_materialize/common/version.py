"""Version numbers."""

__version__ = "0.1.0"

# Raise this when a release corrects a result: every older merge is then rebuilt.
MERGE_REVISION = 1

# Raise this when a release adds a finding: a hit on an older merge then works its findings out afresh.
FINDINGS_REVISION = 2
