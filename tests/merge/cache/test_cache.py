import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from support.cases import PROGRAM, cli, edit_json

from peft_materialize import materialize, verify
from peft_materialize.common.files import digests
from peft_materialize.merge.cache.entries import list_entries


def cached(one, **options):
    return materialize(one.base, one.adapter, **options)


def keys():
    return [entry.key for entry in list_entries()]


def test_a_hit_on_copied_inputs_imports_no_heavy_library(trained, cache):
    path = cached(trained).path
    copies = [
        shutil.copytree(folder, trained.root / f"{folder.name} copy") for folder in (trained.base, trained.adapter)
    ]
    done = cli("--base", copies[0], "--adapter", copies[1], "--json", env={"PYTHONPROFILEIMPORTTIME": 1})
    assert json.loads(done.stdout)["cached"] and json.loads(done.stdout)["path"] == str(path)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "numpy", "transformers", "huggingface_hub", "yaml"}
    assert path.is_relative_to(cache) and (cache / "CACHEDIR.TAG").exists()


@pytest.mark.parametrize(
    "name",
    ["base/model.safetensors", "base/tokenizer.json", "base/config.json", "adapter/adapter_model.safetensors",
     "adapter/adapter_config.json", "adapter/chat_template.jinja"],
)  # fmt: skip
def test_one_changed_byte_is_never_a_hit_even_with_size_and_mtime_kept(trained, name, monkeypatch):
    monkeypatch.setattr(digests, "REMEMBER_FROM", 0)
    monkeypatch.setattr(digests, "_SETTLE_NS", 2 * 10**7)
    (trained.adapter / "chat_template.jinja").write_text("a b")
    time.sleep(0.05)
    first, path = cached(trained), trained.root / name
    status, data = path.stat(), path.read_bytes()
    with path.open("r+b") as file:
        file.write(data[:-4] + bytes([data[-4] ^ 1]) if "safetensors" in name else data.replace(b" ", b"\t", 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = cached(trained)
    assert not second.cached and second.path != first.path


def test_a_digest_is_remembered_only_once_the_file_has_settled(tmp_path, monkeypatch):
    (tmp_path / "big").write_bytes(bytes(1 << 20))

    def recalled():
        digests.LocalFile(tmp_path / "big").hash()
        (file := digests.LocalFile(tmp_path / "big")).recall_digest()
        return file.sha256

    monkeypatch.setattr(digests, "_SETTLE_NS", 600 * 10**9)
    assert recalled() is None
    monkeypatch.setattr(digests, "_SETTLE_NS", 0)
    assert recalled() == digests.LocalFile(tmp_path / "big").hash()


def test_the_key_has_the_options_that_change_the_output_and_no_others(trained):
    key = cached(trained).manifest["key"]
    (trained.adapter / "optimizer.pt").write_bytes(b"unused")
    assert cached(trained, engine="stream", workers=1, min_delta_kept=0.1, allow_partial=True).manifest["key"] == key
    changes = [
        dict(dtype="float32"),
        dict(scale=2),
        dict(rounding="stochastic"),
        dict(ignore_keys="v_proj"),
        dict(max_shard_size="1GB"),
    ]
    assert len({key, *(cached(trained, **change).manifest["key"] for change in changes)}) == 6


def test_list_remove_and_prune_least_recently_used_first(trained, command, cache):
    first, second, third = (cached(trained, scale=scale).manifest["key"] for scale in (1, 2, 3))
    time.sleep(0.02)
    cached(trained)
    listed = json.loads(command("cache", "list", "--json")[1])["entries"]
    assert listed[0]["key"] == first and listed[0]["adapter"] == str(trained.adapter) and not listed[0]["in_use"]
    assert first[:16] in command("cache", "list")[1] and command("cache", "dir")[1] == f"{cache}\n"
    assert command("cache", "prune", "--max-size", int(2.5 * listed[0]["size"]))[:2] == (0, f"removed {second}\n")
    os.utime(cache / "uses-v1" / third, (0, time.time() - 8 * 86400))
    assert command("cache", "prune", "--older-than", "7d")[1] == f"removed {third}\n"
    assert command("cache", "remove", "../x")[0] == 2
    assert command("cache", "remove", first[:8])[0] == 0 and not list((cache / "merges-v1").iterdir())


def test_what_we_did_not_write_stays_and_the_entry_can_come_back(trained, command, cache):
    entry = cached(trained).path
    (entry / "scores.json").write_text("mine")
    theirs = shutil.copytree(entry, cache / "merges-v1" / ("0" * 64))
    (cache / "notes.txt").write_text("mine")
    command("cache", "prune", "--max-size", "0")
    assert (
        [path.name for path in entry.iterdir()] == ["scores.json"] and verify(theirs) and (cache / "notes.txt").exists()
    )
    assert cached(trained).path == entry and verify(entry) and (entry / "scores.json").read_text() == "mine"


def test_a_damaged_entry_is_rebuilt(trained):
    entry = cached(trained).path
    (entry / "merge_manifest.json").write_text("{")
    assert not cached(trained).cached
    edit_json(entry / "config.json", more=1)
    assert not cached(trained).cached and verify(entry)


def test_a_budget_makes_room_before_the_merge(trained, monkeypatch):
    oldest = cached(trained).manifest["key"]
    monkeypatch.setenv("MATERIALIZE_CACHE_MAX_SIZE", str(int(2.5 * list_entries()[0].size)))
    newer = [cached(trained, scale=scale).manifest["key"] for scale in (2, 3)]
    assert oldest not in keys() and set(keys()) == set(newer)


def test_an_entry_in_use_is_spared_until_its_holder_is_killed(trained, command, monkeypatch, caplog):
    key = cached(trained).manifest["key"]
    waiting = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(
        [*PROGRAM, "run", *trained.flags, "--", *waiting], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert command("cache", "prune", "--max-size", "0")[:2] == (0, f"spared {key} (in use)\n")
        assert command("cache", "remove", key)[0] == 2
        monkeypatch.setenv("MATERIALIZE_CACHE_MAX_SIZE", "1kB")
        cached(trained, scale=2)
        assert key in keys() and "goes over MATERIALIZE_CACHE_MAX_SIZE" in caplog.text
        holder.kill()
        assert holder.stdout.read() == b""  # the command ends with its holder
    assert command("cache", "prune")[0] == 0 and keys() == []
