import json

import pytest

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.memo import Memo

KEY = "ab" * 32
DIGESTS = Memo("digests-v1", "sha256", str)


@pytest.mark.parametrize("answer", [None, 0, {10: "a", 9: "b"}, [float("inf")]])
def test_an_answer_is_computed_once(cache, answer):
    memo = Memo("tokenizers-v1", "answer", int | dict[int, str] | list[float] | None)
    assert memo.recall_or_compute(KEY, lambda: answer) == answer
    assert memo.recall_or_compute(KEY, lambda: pytest.fail("computed again")) == answer


def test_an_answer_holds_for_one_version_of_its_file(cache):
    DIGESTS.remember(KEY, "00", version=[1, 2])
    assert DIGESTS.recall(KEY, [1, 2]) == DIGESTS.recall(KEY) == "00"
    assert DIGESTS.recall(KEY, [1, 3]) is None


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:20], lambda text: text.replace("0000", "0001"), lambda _: '{"sha256": 5}', lambda _: "{}"],
)
def test_a_damaged_entry_is_computed_again(cache, damage):
    DIGESTS.remember(KEY, "0000")
    entry = cache / "digests-v1" / f"{KEY}.json"
    entry.write_text(damage(entry.read_text()))
    assert DIGESTS.recall_or_compute(KEY, lambda: "new") == "new"
    assert DIGESTS.recall(KEY) == "new"


@pytest.mark.parametrize(
    "released",
    [{"version": [1, 2], "sha256": "00", "path": "/a"}, {"sha256": "00", "check": digest_of([KEY, "00"])}],
)
def test_entries_of_earlier_releases_are_read(cache, released):
    (cache / "digests-v1").mkdir(parents=True)
    (cache / "digests-v1" / f"{KEY}.json").write_text(json.dumps(released))
    assert DIGESTS.recall(KEY, released.get("version")) == "00"


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MATERIALIZE_CACHE", str(tmp_path / "file" / "cache"))
    assert DIGESTS.recall_or_compute(KEY, lambda: "00") == "00"
