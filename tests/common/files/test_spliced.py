import itertools

import pytest

from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.spliced import Splice, spliced


@pytest.mark.parametrize(
    ("splices", "expected"),
    [
        ([Splice(6, 9, b"x"), Splice(1, 3, b"long")], b"0long345x9"),
        ([Splice(0, 2, b""), Splice(2, 4, b"ab"), Splice(9, 10, b"end")], b"ab45678end"),
    ],
)
def test_every_range_of_a_spliced_file_is_read_right(tmp_path, splices, expected):
    (tmp_path / "file").write_bytes(b"0123456789")
    file = spliced(LocalFile(tmp_path / "file"), splices)
    assert file.size == len(expected)
    for start, stop in itertools.combinations(range(file.size + 1), 2):
        assert file.read(start, stop - start) == expected[start:stop]
    assert spliced(b"0123456789", splices) == expected
