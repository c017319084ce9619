"""A server's temporary folder."""

import subprocess
import sys
import tempfile
from pathlib import Path

from peft_materialize.serve.scratch import ScratchFolder

KILLED = """
import os
from peft_materialize.serve.scratch import ScratchFolder
print(ScratchFolder().path, flush=True)
os.kill(os.getpid(), 9)
"""


def test_the_next_start_removes_a_killed_servers_folder_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    running = ScratchFolder()
    (other := tmp_path / "materialize-serve-notes").mkdir()
    left = Path(subprocess.run([sys.executable, "-c", KILLED], capture_output=True, text=True).stdout.strip())
    assert left.parent == tmp_path
    assert left.is_dir()
    new = ScratchFolder()
    assert set(tmp_path.glob("materialize-*")) == {running.path, new.path, other}
    running.remove()
    new.remove()
