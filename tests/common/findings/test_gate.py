"""A result that is known to be wrong leaves by no way out, until its code is accepted."""

import json
import re
from pathlib import Path

import pytest
from support.cases import codes, read_json

import peft_materialize
from peft_materialize import MaterializeError, merged, verify


@pytest.fixture
def doubled(trained):
    """The base holds the adapter already."""
    trained.base, trained.output = trained.merge().path, trained.root / "doubled"
    trained.flags = ["--base", trained.base, "--adapter", trained.adapter]
    return trained


def found(out):
    return [(one["code"], one["severity"], one["accepted"]) for one in json.loads(out)["findings"]]


@pytest.mark.parametrize("more", [[], ["--dry-run"]])
def test_a_refusal_and_an_accepted_result_both_list_the_finding(doubled, command, more):
    code, out, _ = command(*doubled.flags, *more, "--json")
    assert (code, found(out)) == (1, [("applied-twice", "wrong", False)])
    code, out, err = command(*doubled.flags, *more, "--json", "--accept", "applied-twice")
    assert (code, found(out)) == (0, [("applied-twice", "wrong", True)])
    assert err.count("[applied-twice]") == 1


def test_the_manifest_records_what_was_accepted(doubled):
    doubled.merge(accept="applied-twice")
    manifest = read_json(doubled.output / "merge_manifest.json")
    [finding] = manifest["findings"]
    assert finding["accepted"]
    assert manifest["warnings"] == [finding["message"]]


def test_verify_needs_the_code_again(doubled):
    doubled.merge(accept="applied-twice")
    with pytest.raises(MaterializeError, match="--accept applied-twice"):
        verify(doubled.output)
    assert codes(verify(doubled.output, accept="applied-twice")) == ["applied-twice"]


def test_gguf_needs_the_code_again(doubled, command):
    doubled.merge(accept="applied-twice")
    code, out, _ = command("gguf", doubled.output, "--output", doubled.root / "model.gguf", "--json")
    assert (code, found(out)) == (1, [("applied-twice", "wrong", False)])
    assert not (doubled.root / "model.gguf").exists()


def test_merged_is_refused_when_it_is_opened(doubled):
    with pytest.raises(MaterializeError, match="--accept applied-twice"):
        merged(doubled.base, doubled.adapter)
    assert codes(merged(doubled.base, doubled.adapter, accept=["applied-twice"])) == ["applied-twice"]


def test_a_mistyped_code_is_bad_input(trained):
    trained.refused("--accept", "applied-twice", accept="aplied-twice")


def test_the_source_uses_every_code_and_no_other():
    from peft_materialize.common.findings import CATALOGUE

    files = [path for path in Path(peft_materialize.__file__).parent.rglob("*.py") if "catalogue" not in path.parts]
    source = "\n".join(path.read_text() for path in files)
    assert set(re.findall(r'\bfinding\(\s*"([\w-]+)"', source)) <= CATALOGUE.keys()
    assert [code for code in CATALOGUE if f'"{code}"' not in source] == []
