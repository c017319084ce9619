"""What the report of a merge holds."""

import pytest
from support.cases import edit_tensors

from peft_materialize.evaluate.reports.heat_maps import heat_maps
from peft_materialize.evaluate.reports.merge_page import merge_page
from peft_materialize.merge.checks.verification import describe_logits
from peft_materialize.merge.manifest import MergeManifest, read_manifest
from peft_materialize.merge.planning.audits.rounding import wider_output


def layers(count, size):
    return {f"model.layers.{n}.mlp.weight": {"relative_change": size, "delta_kept": 1.0} for n in range(count)}


def test_the_default_rounding_is_called_auto(trained):
    assert "rounding auto" in merge_page(read_manifest(trained.merge().path))["facts"]["Options"]


def test_the_result_of_verify_is_shown(trained):
    manifest = read_manifest(trained.merge(verify=True).path)
    assert merge_page(manifest)["facts"]["Verified"] == describe_logits(manifest.logits)


def test_a_finding_shows_as_accepted(trained):
    edit_tensors(trained.adapter_file, lambda tensors: {name: 0 * tensor for name, tensor in tensors.items()})
    [found] = merge_page(read_manifest(trained.merge(accept="changes-nothing").path))["findings"]
    assert (found.code, found.severity, found.accepted) == ("changes-nothing", "wrong", True)


def test_a_float32_merge_is_not_told_to_use_float32():
    assert "float32" not in wider_output(MergeManifest(dtype="float32"))


def test_the_tensors_that_stand_out_are_named():
    tensors = layers(80, 0.002) | {"model.layers.77.mlp.weight": {"relative_change": 0.05, "delta_kept": 0.4}}
    sizes, shares = heat_maps(tensors)
    assert next(iter(sizes.extremes.items())) == ("model.layers.77.mlp", "500")
    assert shares.extremes == {"model.layers.77.mlp": "40"}


def test_many_layers_are_spread_over_maps_that_fit_the_page():
    assert [len(one.layers) for one in heat_maps(layers(36, 0.002))[0].maps] == [16, 16, 4]


@pytest.mark.parametrize(
    "size, unit", [(0.2, "%"), (2e-3, "parts per 10,000"), (2e-5, "parts per million"), (2e-6, "parts per 10 million")]
)
def test_the_unit_is_in_words(size, unit):
    sizes = heat_maps(layers(1, size))[0]
    assert sizes.title == f"Size of the change, in {unit} of the weight's norm"
    assert sizes.maps[0].rows["mlp"][0].text == "20"
