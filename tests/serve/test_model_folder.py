"""The folder that vLLM starts on. Its path is part of the key of vLLM's compile cache."""

import subprocess

import pytest
from support.vllm_env import vllm_bin, vllm_environ

from peft_materialize.serve.vllm.launcher.model_folder import make_model_folder

FILES = {"config.json": b"{}", "additional_chat_templates/tools.jinja": b"{{ tools }}"}


def test_only_the_same_files_get_the_same_path(tmp_path):
    first = make_model_folder(FILES, tmp_path / "first")
    assert make_model_folder(FILES, tmp_path / "second") == first
    assert make_model_folder(FILES | {"config.json": b"{ }"}, tmp_path / "third") != first
    assert sorted(len(path.name) for path in first.parent.iterdir()) == [32, 32]


def test_a_folder_that_was_edited_is_not_served(tmp_path):
    (make_model_folder(FILES, tmp_path / "first") / "config.json").write_text("edited")
    assert (make_model_folder(FILES, tmp_path / "second") / "config.json").read_text() == "{}"


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setenv("MATERIALIZE_CACHE", "/dev/null/cache")
    assert (make_model_folder(FILES, tmp_path / "model") / "config.json").read_text() == "{}"


@pytest.mark.slow
def test_vllm_computes_the_same_cache_key_at_a_second_start(bases, tmp_path):
    files = {path.name: path.read_bytes() for path in bases("llama").glob("*.json")}
    folders = [make_model_folder(files, tmp_path / start) for start in ("first", "second")]
    program = """
import sys
from vllm.engine.arg_utils import EngineArgs
for number, folder in enumerate(sys.argv[1:]):
    arguments = EngineArgs(folder, max_model_len=64, model_loader_extra_config={"names_folder": str(number)})
    print("key", arguments.create_engine_config().compute_hash())
"""
    command = [vllm_bin() / "python", "-c", program, *folders, bases("llama")]
    lines = subprocess.check_output(command, env=vllm_environ(), text=True).splitlines()
    first, second, under_another_path = (line for line in lines if line.startswith("key "))
    assert first == second != under_another_path
