"""A server's temporary folder. If the server is killed, the next one to start removes it."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.files.owners import OWNER, is_dead, new_owner, start_heartbeat

_PREFIX = "materialize-serve-"


class ScratchFolder:
    """Creating one makes a private folder at `path`, and removes those that killed servers have left."""

    def __init__(self) -> None:
        parent = Path(tempfile.gettempdir())
        _remove_abandoned(parent)
        self.path = parent / f"{_PREFIX}{new_owner()}"
        self.path.mkdir(mode=0o700)
        self._stop_heartbeat = start_heartbeat(lambda: self.path)

    def remove(self) -> None:
        """Remove the folder, with all that is in it."""
        self._stop_heartbeat()
        shutil.rmtree(self.path, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        owner = folder.name.removeprefix(_PREFIX)
        with suppress(OSError):  # another start is removing it too
            if re.fullmatch(OWNER, owner) and folder.lstat().st_uid == os.getuid() and is_dead(owner, folder):
                shutil.rmtree(folder)
