import json
import signal
import subprocess
import sys

import pytest
from support.cases import PROGRAM

from peft_materialize import materialize
from peft_materialize.merge.cache.entries import list_entries


def test_a_path_stays_one_argument_whatever_is_in_it(trained, command, monkeypatch):
    monkeypatch.setenv("MATERIALIZE_CACHE", str(trained.root / "a b;$(touch x) {name}"))
    show = "import json, sys; print(json.dumps(sys.argv[1:]))"
    code, out, _ = command(
        "run", *trained.flags, "--", sys.executable, "-c", show, "path={model},x", '{"a": 1}', "--lora_r", "--"
    )
    assert (code, json.loads(out)) == (0, [f"path={list_entries()[0].path},x", '{"a": 1}', "--lora_r", "--"])


@pytest.mark.parametrize("script, code, left", [("exit 0", 0, 0), ("exit 7", 7, 1), ("kill -9 $$", 137, 1)])
def test_rm_frees_the_entry_only_after_success(trained, command, script, code, left):
    assert (
        command("run", *trained.flags, "--rm", "--", "sh", "-c", f'test -f "$0/config.json" && {script}', "{model}")[0]
        == code
    )
    assert len(list_entries()) == left


@pytest.mark.parametrize("words", [["no-such-program", "{model}"], ["echo {model}"]])
def test_a_missing_command_is_refused_before_merging(trained, command, words):
    code, _, err = command("run", *trained.flags, "--", *words)
    assert code == 2 and f"{words[0]}: command not found" in err and not list_entries()


def test_a_script_with_no_interpreter_is_bad_input(trained, command):
    (script := trained.root / "evaluate").write_text("echo")
    script.chmod(0o755)
    code, _, err = command("run", *trained.flags, "--", script)
    assert code == 2 and "#!" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_reach_the_command(trained, number):
    materialize(trained.base, trained.adapter)
    script = f"import signal, sys, time; signal.signal({number}, lambda *_: sys.exit(42)); "
    script += "time.sleep(1); print(flush=True); time.sleep(60)"
    arguments = [*PROGRAM, "run", *trained.flags, "--", sys.executable, "-c", script]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == 42
