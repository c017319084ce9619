"""The noise of a server's arithmetic: the KL that low precision alone causes in a model.

It is measured on the merge's own tensors, which are computed as they are read. No model is written, and a large
decoder is held a layer at a time.
"""

import functools
from typing import Any

from peft_materialize.formats.architecture.quiet import using_peft
from peft_materialize.merge.checks.layer_by_layer import load_by_layer
from peft_materialize.merge.checks.logits import running
from peft_materialize.merge.checks.memory import merged_model_goes_by_layer
from peft_materialize.merge.checks.reference import Loader
from peft_materialize.merge.checks.sampling import Rows, at_ids, listed_kl, logits_of
from peft_materialize.merge.checks.trainer_record import in_precision, record_for
from peft_materialize.merge.checks.unwritten import merged_model, merged_model_in_fp8
from peft_materialize.merge.compute.kernels.precision import exact_arithmetic
from peft_materialize.merge.inputs.adapters.record import Sample
from peft_materialize.merge.inputs.loading import load_model
from peft_materialize.merge.planning.adapter_merge import AdapterMerge


def measure_noise(merge: AdapterMerge, samples: list[Sample]) -> float:
    """Return the KL between the merge in fp32, and the merge in the coarser of its server's and trainer's precision."""
    floats = merged_model(merge.inputs.base, merge.ready_float_plan(), merge.kernel)
    load: Loader = functools.partial(load_model, how=merge.recipe)
    if merged_model_goes_by_layer(floats, merge):
        load = load_by_layer
    record = record_for(merge)
    precision = "int8" if record and record.precision == "int8" else "bfloat16"

    with using_peft(), exact_arithmetic():
        with running("the merge, to measure its noise", lambda: load(floats, floats.config), merge) as model:
            exact = _listed_rows(model, samples)
            if merge.recipe.quantize != "fp8":
                return listed_kl(exact, _listed_rows(in_precision(model, precision), samples))
        quantized = merged_model_in_fp8(floats, merge.ready_plan(), merge.kernel)
        with running("the merge in FP8", lambda: load(quantized, quantized.config), merge) as model:
            return listed_kl(exact, _listed_rows(in_precision(model, "fp8"), samples))


def _listed_rows(model: Any, samples: list[Sample]) -> Rows:
    """Run the model, and return its log-probabilities of the samples' ids. A server may have cut a prompt short."""
    rows = []
    outputs = logits_of(model, [sample.tokens for sample in samples])
    for sample, logits in zip(samples, outputs, strict=True):
        rows += at_ids(logits[: len(sample.ids)], sample.ids)
    return rows
