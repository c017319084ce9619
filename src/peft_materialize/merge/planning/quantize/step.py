"""Applies `--quantize` to a plan: to its tensors, its config.json and its findings."""

import dataclasses

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.quantization import modelopt
from peft_materialize.formats.quantization.formats import quantized_at_run_time
from peft_materialize.formats.quantization.interface import ACTIVATIONS
from peft_materialize.formats.quantization.settings import with_settings
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.base import CONFIG, Base
from peft_materialize.merge.planning.audits.vllm_loading import vllm_loading_findings

from .fp8 import to_fp8
from .keep import keep


def quantize_plan(plan: Plan, base: Base | None, kind: str, trusts_code: bool) -> Plan:
    """Return the plan to write, given that of a float model with the tensor names of `base`.

    `kind` is "none", "keep" or "fp8". Even with "none", a quantized base may call for a note.
    `base` is None for a blend of two lone files.
    """
    if base is None:
        if kind != "none":
            raise MaterializeError("--quantize needs a model's config, and a lone file has none", "give model folders")
        return plan
    # vLLM would take a folder with this file for a quantized one.
    files = {name: file for name, file in plan.side_files.items() if name != modelopt.SIDE_FILE}
    plan = dataclasses.replace(plan, side_files=files)
    # What a server quantizes for the base, such as its KV cache, and no longer will for the output.
    lost = quantized_at_run_time(base.quantization, base.stored_tensors) if base.quantization else []
    if kind != "none":
        config = side_object(files, CONFIG)
        sources = {name: tensor.source for name, tensor in plan.tensors.items()}
        layout = declared_layout(config, None, sources, base.remote_code(trusts_code))
        if kind == "keep":
            plan, settings = keep(plan, base, layout)
        else:
            plan, settings = to_fp8(plan, layout, base.label)
        if settings:
            config = with_settings(config, settings)
            findings = (*plan.findings, *vllm_loading_findings(config, plan.tensors))
            files = {**plan.side_files, CONFIG: json_bytes(config)}
            plan = dataclasses.replace(plan, side_files=files, findings=findings)
            lost = [] if kind == "keep" else [what for what in lost if what != ACTIVATIONS]
    if not lost:
        return plan
    message = (
        f"the base is served with its {' and its '.join(lost)} quantized, and the output is not, "
        "so their scores differ by more than the training"
    )
    return dataclasses.replace(plan, findings=(*plan.findings, finding("baseline-differs", message)))
