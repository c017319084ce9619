"""What the command line prints."""

import io
import sys

from peft_materialize.cli.terminal import Terminal


def test_a_result_that_stdout_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    Terminal(quiet=True, as_json=False).result("précision 0.5", {})
    assert sys.stdout.buffer.getvalue() == b"pr\\xe9cision 0.5\n"
