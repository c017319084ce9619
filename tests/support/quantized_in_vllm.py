"""Runs in vLLM's environment, on a JSON job with two lists of model folders.

Those under "run" are loaded and score some tokens. For those under "ask", whose kernels the CPU build lacks, vLLM's
own config class says which of the given layers it would take for floats.
"""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch


def scores(folder, job):
    from vllm import LLM, SamplingParams

    llm = LLM(folder, **job["options"])
    [scored] = llm.generate({"prompt_token_ids": job["tokens"]}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    [fp8] = llm.apply_model(lambda model: [n for n, p in model.named_parameters() if "float8" in str(p.dtype)])
    llm.llm_engine.engine_core.shutdown()
    pairs = zip(scored.prompt_logprobs[1:], job["tokens"][1:], strict=True)
    return {"logprobs": [step[token].logprob for step, token in pairs], "fp8": fp8}


def float_layers(folder, layers):
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
    from vllm.model_executor.models.llama import LlamaForCausalLM

    config = VllmConfig(model_config=ModelConfig(folder, dtype="bfloat16", max_model_len=256))
    config.quant_config.packed_modules_mapping = LlamaForCausalLM.packed_modules_mapping

    def is_float(name):
        layer = MagicMock(spec=RoutedExperts if name.endswith("experts") else LinearBase)
        names = {f"ckpt_{part}_proj_name": f"{part}_proj" for part in ("gate", "up", "down")}
        layer.configure_mock(moe_config=MagicMock(), **names)
        try:
            method = config.quant_config.get_quant_method(layer, name)
        except ValueError as error:
            if "not supported" in str(error):  # it looked for a quantized kernel
                return False
            raise
        return method is None or isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod)

    with set_current_vllm_config(config), patch.object(UnquantizedFusedMoEMethod, "__init__", return_value=None):
        return list(filter(is_float, layers))


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    results = {folder: float_layers(folder, layers) for folder, layers in job["ask"].items()}
    results |= {folder: scores(folder, job) for folder in job["run"]}
    Path(sys.argv[2]).write_text(json.dumps(results))
