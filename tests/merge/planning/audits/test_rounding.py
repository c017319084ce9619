"""What the audit of rounding says about manifests, including those that earlier releases stored."""

import pytest

from peft_materialize.merge.manifest import MergeManifest, TensorRecord
from peft_materialize.merge.planning.audits.rounding import lost_what_auto_now_keeps, rounding_findings


def stored(delta_kept, tensors, quantize="none", rounding="auto"):
    return MergeManifest(
        delta_kept=delta_kept,
        tensors={str(index): TensorRecord(*fields) for index, fields in enumerate(tensors)},
        options={"scale": [1.0], "rounding": rounding},
        contents={"options": {"quantize": quantize}},
        findings_revision=1,
    )


@pytest.mark.parametrize(
    "delta_kept, relative_change, rounding, expected",
    [
        (1.0, 3e-3, "auto", []),
        (1.08, 2e-4, "auto", ["rounding-noise"]),
        (19.89, 4e-6, "auto", ["rounding-noise"]),
        (1.0, 2e-4, "stochastic", []),  # a base that is FP8 already gains far less noise
        (1.0, 1e-6, "stochastic", ["rounding-noise"]),
        (0.3, 2e-4, "auto", ["change-lost"]),
    ],
)
def test_fp8s_noise_is_estimated_where_it_was_not_measured(delta_kept, relative_change, rounding, expected):
    manifest = stored(delta_kept, [(delta_kept, relative_change)], "fp8", rounding)
    assert [finding.code for finding in rounding_findings(manifest, in_sweep=False)] == expected


@pytest.mark.parametrize(
    "delta_kept, tensors, expected",
    [
        (0.64, [(1.0, 4e-7, "gain"), (0.0, 2e-7)], True),
        (0.99, [(1.0, 4e-3), (0.0, 2e-7)], False),  # nothing that matters was lost
        (0.5, [(0.5, 1e-6, "stochastic")], False),  # it would be lost again
    ],
)
def test_only_a_merge_that_lost_its_faintest_tensors_is_rebuilt(delta_kept, tensors, expected):
    assert lost_what_auto_now_keeps(stored(delta_kept, tensors)) is expected
