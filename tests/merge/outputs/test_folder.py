"""What is found at --output decides."""

import hashlib
import json
import os
import shutil

import pytest
from support.cases import edit_json, read_json, snapshot

from peft_materialize import MaterializeError, materialize, verify
from peft_materialize.common.files import disk as files
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.staging import Staging
from peft_materialize.merge.checks import hashes

MANIFEST = "merge_manifest.json"


def again(one, **options):
    return materialize(one.base, one.adapter, one.output, **options)


def flip_a_byte(file, seconds_later):
    status, content = file.stat(), file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + seconds_later * 10**9))


def test_the_manifest_keeps_the_contract(case):
    one = case().train()
    manifest = again(one).manifest
    assert manifest == read_json(one.output / MANIFEST)
    assert dict(list(manifest.items())[:7]) == {
        "schema": "merged_peft_eval_cache_v1", "base_model": str(one.base), "adapter": str(one.adapter),
        "adapter_sha256": hashlib.sha256(one.adapter_file.read_bytes()).hexdigest(), "dtype": "bfloat16",
        "container": "causal_lm", "optimizer_state_included": False,
    }  # fmt: skip
    on_disk = {
        name: {"sha256": sha, "size": (one.output / name).stat().st_size} for name, sha in snapshot(one.output).items()
    }
    assert manifest["files"] | {MANIFEST: on_disk[MANIFEST]} == on_disk


def test_the_same_merge_is_a_hit_from_other_paths_and_engines(trained):
    trained.output.mkdir()
    assert not again(trained).cached
    (trained.output / "results.json").write_text("{}")
    written = (trained.output / "model.safetensors").stat().st_mtime_ns
    moved = shutil.copytree(trained.adapter, trained.root / "moved")
    hit = materialize(trained.base, moved, trained.output, engine="transformers", workers=3)
    assert hit.cached and hit.adapters == [str(moved)] and hit.manifest["adapter"] == str(trained.adapter)
    assert (trained.output / "model.safetensors").stat().st_mtime_ns == written
    assert verify(trained.output).manifest == hit.manifest


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "config.json").unlink(),
        lambda folder: os.truncate(folder / "model.safetensors", 99),
        lambda folder: flip_a_byte(folder / "model.safetensors", seconds_later=60),
        lambda folder: edit_json(folder / MANIFEST, merge_revision=0, key="0" * 64),
        lambda folder: edit_json(folder / MANIFEST, merge_revision=0),
    ],
)
def test_a_damaged_or_outdated_merge_is_rebuilt(trained, damage):
    expected = again(trained).manifest["files"]
    damage(trained.output)
    assert not again(trained).cached
    assert verify(trained.output).manifest["files"] == expected


def test_a_file_that_was_only_touched_is_still_a_hit(trained):
    later = (again(trained).path / MANIFEST).stat().st_mtime + 60
    os.utime(trained.output / "model.safetensors", (later, later))
    assert again(trained).cached


@pytest.fixture(params=["small files", "large files"])
def either_size(request, monkeypatch):
    if request.param == "large files":
        monkeypatch.setattr(hashes, "REMEMBER_FROM", 0)


@pytest.mark.parametrize("is_copied", [False, True])
def test_an_edit_that_keeps_the_size_and_the_mtime_is_no_hit(trained, either_size, is_copied):
    file = again(trained).path / "model.safetensors"
    flip_a_byte(file, seconds_later=0)
    edited = file.read_bytes()
    with pytest.raises(MaterializeError, match=r"model\.safetensors has another sha256"):
        verify(trained.output)
    if is_copied:
        trained.output = shutil.copytree(trained.output, trained.root / "copy", copy_function=shutil.copy)
    assert [again(trained).cached for _ in range(2)] == [False, True]
    assert verify(trained.output)
    assert [path.read_bytes() for path in trained.output.glob("set-aside/*/*")] == [edited]


def test_a_hit_reads_no_large_file_that_is_untouched(trained, monkeypatch):
    monkeypatch.setattr(hashes, "REMEMBER_FROM", 10_000)
    again(trained)
    read, original = [], LocalFile.hash
    monkeypatch.setattr(LocalFile, "hash", lambda file, *more: read.append(file.path) or original(file, *more))
    assert again(trained).cached
    assert trained.output / "model.safetensors" not in read
    again(trained, rehash=True)
    assert trained.output / "model.safetensors" in read


@pytest.mark.parametrize("in_cache", [False, True])
@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "additional_chat_templates/tools.jinja", "special_tokens_map.json", "params.json"]
)
def test_a_file_that_a_loader_would_read_is_set_aside(trained, name, in_cache, caplog):
    trained.output = None if in_cache else trained.output
    folder = again(trained).path
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("{}"), (folder / "scores.json").write_text("mine")
    with pytest.raises(MaterializeError, match="would be loaded"):
        verify(folder)
    assert [again(trained).cached for _ in range(2)] == [False, True]
    [kept] = folder.glob(f"set-aside/*/{name}")
    assert not (folder / name).exists()
    assert str(kept) in caplog.text
    assert (folder / "scores.json").read_text() == "mine"


def test_overwrite_keeps_what_the_user_edited(trained):
    edit_json(again(trained).path / "config.json", rms_norm_eps=0.5)
    again(trained, scale=0.5, overwrite=True), again(trained, scale=0.25, overwrite=True)
    [kept] = trained.output.glob("set-aside/*/config.json")
    assert '"rms_norm_eps": 0.5' in kept.read_text()


def test_another_merge_needs_overwrite_and_a_foreign_file_blocks_even_that(trained):
    again(trained, max_shard_size="10kB")
    trained.refused("--scale was 1 and is 0.5 now", "--overwrite", scale=0.5)
    (trained.output / "eval").mkdir()
    (trained.output / "eval" / "scores.json").write_text("{}")
    trained.refused("eval/scores.json", scale=0.5, overwrite=True)
    shutil.rmtree(trained.output / "eval")
    assert snapshot(trained.output).keys() != snapshot(again(trained, scale=0.5, overwrite=True).path).keys()
    assert sorted(path.name for path in trained.root.iterdir()) == ["adapter", "base", "output"]


def test_a_failed_replacement_keeps_the_old_merge(trained):
    again(trained)
    trained.refused("overflow", scale=1e9, dtype="float16", overwrite=True)


def test_an_older_scripts_output(trained):
    shutil.copytree(trained.base, trained.output)
    (trained.output / MANIFEST).write_text(json.dumps({"schema": "merged_peft_eval_cache_v1"}))
    trained.refused("older script", "--overwrite")
    with pytest.raises(MaterializeError, match="no hashes") as caught:
        verify(trained.output)
    assert caught.value.exit_code == 1
    (trained.output / "results.json").write_text("{}")
    trained.refused("results.json", overwrite=True)
    (trained.output / "results.json").unlink()
    assert not again(trained, overwrite=True).cached and trained.error() < 0.04


def test_nothing_else_is_ever_replaced(trained):
    (trained.root / "notes").mkdir()
    (trained.root / "notes" / ".hidden").write_text("mine")
    (trained.root / "link").symlink_to(trained.base)
    other = shutil.copytree(trained.base, trained.root / "other model")
    for output in (trained.root / "notes", trained.root / "notes" / ".hidden", other):
        trained.refused("choose another output path", output=output, overwrite=True)
    for output in (trained.base, trained.adapter, trained.root, trained.root / "link"):
        trained.refused("is an input", output=output, overwrite=True)


def test_a_manifest_cannot_point_deletion_outside_its_folder(trained):
    again(trained)
    edit_json(trained.output / MANIFEST, files={"../adapter/adapter_config.json": {"size": 1}})
    again(trained, overwrite=True)
    assert trained.adapter_config.exists()


@pytest.mark.parametrize("name", ["adapter_config.json", "pytorch_model.bin", "extra.safetensors"])
def test_stray_weights_fail_verify_and_prevent_a_hit(trained, name):
    again(trained)
    (trained.output / name).write_text("{}")
    trained.refused(name)
    with pytest.raises(MaterializeError, match=name):
        verify(trained.output)


def test_a_folder_that_cannot_be_renamed_is_filled_from_inside(trained, monkeypatch):
    trained.output.mkdir()
    monkeypatch.chdir(trained.output)
    inode = trained.output.stat().st_ino
    again(trained, max_shard_size="10kB")
    manifest = again(trained, overwrite=True).manifest
    assert trained.output.stat().st_ino == inode
    assert {path.name for path in trained.output.iterdir()} == {*manifest["files"], MANIFEST}


def test_too_little_space_is_refused_before_writing(trained, monkeypatch):
    monkeypatch.setattr(files.shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 0, 1000))
    with pytest.raises(MaterializeError, match=r"not enough disk space.* 1\.0 kB free") as caught:
        again(trained)
    assert caught.value.exit_code == 3
    assert sorted(path.name for path in trained.root.iterdir()) == ["adapter", "base"]


def test_an_output_of_the_first_release_is_still_whole_and_still_a_hit(tmp_path, request):
    stored = shutil.copytree(request.config.rootpath / "tests" / "support" / "release-0.1", tmp_path / "stored")
    manifest = verify(stored / "output").manifest
    assert (
        materialize(stored / "base", stored / "adapter", stored / "output", max_shard_size="2kB").manifest == manifest
    )


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", [".DS_Store", "._model.safetensors"])
def test_a_file_managers_notes_are_not_the_users_files_and_not_weights(trained, monkeypatch, name, inside):
    trained.output.mkdir()
    (trained.output / name).write_bytes(b"\0\5\x16\7")
    monkeypatch.chdir(trained.output if inside else trained.root)
    assert [again(trained).cached for _ in range(2)] == [False, True]
    assert again(trained, scale=0.5, overwrite=True).manifest == verify(trained.output).manifest


@pytest.mark.parametrize("journal", [b"{", b"{}", b'{"names": 1}'])
def test_a_journal_that_cannot_be_read_stops_a_replacement(trained, monkeypatch, journal):
    again(trained, max_shard_size="10kB")
    monkeypatch.chdir(trained.output)
    with Staging(trained.output) as staging:  # as a process leaves it that died after removing the manifest
        left = staging.path.with_name(staging.path.name.replace(f"-{os.getpid()}-", "-999999999-")).with_suffix(
            ".commit"
        )
    left.mkdir()
    (left / "leaving.json").write_bytes(journal)
    (trained.output / MANIFEST).unlink()
    before = snapshot(trained.output)
    with pytest.raises(MaterializeError, match=r"cannot read .*leaving\.json") as caught:
        again(trained, overwrite=True)
    assert caught.value.exit_code == 3 and snapshot(trained.output) == before
