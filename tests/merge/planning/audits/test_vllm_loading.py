"""Which quantized outputs vLLM does not load."""

import pytest

from peft_materialize.merge.planning.audits.vllm_loading import vllm_loading_findings

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
FP8 = {"quant_method": "compressed-tensors"}
MAMBA = ["layers.0.mamba.x_proj.weight", "layers.0.mamba.in_proj.weight", "layers.0.mlp.up_proj.weight_scale"]


@pytest.mark.parametrize(
    ("settings", "tensors", "loads"),
    [
        (None, MAMBA, True),
        ({"quant_method": "bitsandbytes"}, [], False),
        (GPTQ, [], True),
        (GPTQ | {"desc_act": True}, [], False),
        (GPTQ | {"desc_act": True, "group_size": -1}, [], True),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"desc_act": True}}}, [], False),
        (FP8, MAMBA, True),
        (FP8, [*MAMBA, "layers.0.mamba.in_proj.weight_scale"], False),
        (FP8, ["layers.0.mixer.in_proj.weight", "layers.0.mixer.in_proj.weight_scale"], True),  # Mamba-2
    ],
)
def test_only_what_vllm_cannot_load_has_a_finding(settings, tensors, loads):
    found = vllm_loading_findings({"quantization_config": settings}, tensors)
    assert [one.code for one in found] == ([] if loads else ["vllm-cannot-load"])
