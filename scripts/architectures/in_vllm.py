"""Runs in vLLM's environment: does vLLM serve each family's merge as it was trained, and does a swap equal a start?

One vLLM starts on the merged folder, and is compared with the live PEFT model. A second starts on a model in which
every tensor is another. It swaps to the merge with all tensors, and then to the base and back with only those that
change, as a server does. Both times its log-probabilities must be exactly those of the first.
"""

import gc
import json
import re

import torch
from merging import AUTOS, UNBUILT, WRONG, adapted, build_base, first_that_works, load, one_line, where
from tiny import SIZES, Unbuildable, of_text

from peft_materialize import MaterializeError, materialize
from peft_materialize.common.progress import Progress
from peft_materialize.serve.merges import open_for_serving, spec_of
from peft_materialize.serve.refusals import RestartNeeded
from peft_materialize.serve.vllm.frontend.running import reload_workers
from peft_materialize.vllm import swap

SWAPS, RESTARTS, FAILED = "swaps", "asks for a restart", "the swap failed"
SWAPS_UNCOMPARED = "swaps, but vLLM and transformers differ on the base itself"
TOLERANCE = {"float32": 0.04, "bfloat16": 0.2}
TOKENS = torch.randint(10, 100, (48,), generator=torch.Generator().manual_seed(0)).tolist()
LIMITS = dict(enforce_eager=True, max_model_len=128, max_num_seqs=2, max_num_batched_tokens=128, max_logprobs=-1)

# vLLM's CPU kernels need heads of 32 and more, so these models are twice as wide as the others.
WIDER = {pattern: {16: 32, 24: 64, 64: 128, 96: 128}.get(size, size) for pattern, size in SIZES.items()}
AXES = {"rope_parameters": {"mrope_section": [8, 4, 4]}}
DELTA_NET = {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "qk_nope_head_dim": 32, "qk_head_dim": 96}
MAMBA2 = {"mamba_d_head": 32, "mamba_d_ssm": 256}
DENSE = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "phi", "phi3", "granite", "olmo2", "olmo3")},
    **{
        name: {}
        for name in ("gemma2", "gemma3_text", "gemma4_text", "glm4", "cohere2", "gpt2", "gpt_neox", "opt", "exaone4")
    },
}
MIXTURES = {
    **{name: {} for name in ("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "olmoe", "granitemoe")},
    "deepseek_v3": LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "routed_scaling_factor": 1.0},
    "glm4_moe": {"head_dim": 32},
    "llama4_text": {},
}
# Mamba-1, as in Jamba, and Nemotron-H's experts have no kernels for the CPU.
HYBRIDS = {
    "qwen3_next": DELTA_NET,
    "mamba2": {},
    "falcon_h1": MAMBA2,
    "granitemoehybrid": {"mamba_d_head": 32},
    "lfm2": {"block_dim": 128, "conv_dim": 128, "block_ff_dim": 128, "layer_types": ["conv", "full_attention"]},
}
MULTIMODAL = {
    "qwen2_5_vl": of_text(**AXES),
    "qwen3_vl": of_text(**AXES),
    "qwen3_5": of_text(**DELTA_NET, **AXES),
    "qwen3_5_moe": of_text(**DELTA_NET, **AXES),
    "gemma3": {},
    "mistral3": {},
    "llava": {},
}
FAMILIES = DENSE | MIXTURES | HYBRIDS | MULTIMODAL
IN_16_BITS = re.compile(r"qwen3_(next|5.*)")  # their CPU kernels have no fp32


def start(folder, dtype, **options):
    from vllm import LLM

    if "vision_config" in json.loads((folder / "config.json").read_text()):
        options["language_model_only"] = True
    return LLM(str(folder), dtype=dtype, skip_tokenizer_init=True, kv_cache_memory_bytes=1 << 26, **LIMITS, **options)


def stop(llm):
    llm.llm_engine.engine_core.shutdown()
    gc.collect()


def served_by(llm):
    """Every log-probability of the prompt, and of three tokens that follow, which take the kernels for decoding."""
    from vllm import SamplingParams

    wanted = SamplingParams(max_tokens=3, temperature=0, prompt_logprobs=-1, logprobs=-1, ignore_eos=True)
    [answer] = llm.generate({"prompt_token_ids": TOKENS}, wanted, use_tqdm=False)
    steps = [*answer.prompt_logprobs[1:], *answer.outputs[0].logprobs]
    return torch.tensor([[step[token].logprob for token in sorted(step)] for step in steps])


@torch.no_grad()
def computed_by(model):
    return model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0, :-1].log_softmax(-1)


def build(name, args, folder, dtype):
    """Saves the base, the adapter and the other model. Returns what the base and the live model compute."""
    auto = next(auto for auto, names in AUTOS.items() if name in names)
    shape = dict(sizes=WIDER, fixes=FAMILIES.get(name))
    model, inputs, _ = first_that_works(lambda n: build_base(name, auto, folder / "base", n, **shape), (2, 4))
    model.to(getattr(torch, dtype)).save_pretrained(folder / "base")
    for parameter in model.parameters():
        parameter.data.mul_(1.25)
    model.save_pretrained(folder / "other")
    for part in ("base", "other") if name in MULTIMODAL else ():  # vLLM reads it even with the towers turned off
        (folder / part / "preprocessor_config.json").write_text('{"image_processor_type": "CLIPImageProcessor"}')
    plain = computed_by(load(auto, folder / "base")[0])
    _, live, *_ = adapted(auto, folder / "base", inputs, args)
    live.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return plain, computed_by(live)


def swap_only_changes(llm, **options):
    spec = spec_of(open_for_serving(options, Progress()))
    reload_workers(lambda method, *arguments: llm.collective_rpc(method, args=arguments), spec, only_changes=True)
    llm.reset_prefix_cache()


def check(name, args, folder, note):
    dtype = "bfloat16" if IN_16_BITS.fullmatch(name) else "float32"
    base, adapter = folder / "base", folder / "adapter"
    try:
        plain, live = build(name, args, folder, dtype)
    except Exception as error:
        return UNBUILT, one_line(error) if isinstance(error, Unbuildable) else where(error)
    note(UNBUILT, "vLLM died on the merged folder")
    merged = materialize(base, adapter, folder / "merged").path
    try:
        fresh = served_by(llm := start(merged, dtype))
        stop(llm)
        before = served_by(llm := start(folder / "other", dtype))
    except Exception as error:
        return UNBUILT, f"vLLM does not run it: {where(error)}"

    def distance(served, expected):
        return float((served[: len(expected)] - expected).norm() / (plain - live).norm())

    detail = f"{dtype}; error {distance(fresh, live):.2g}"
    is_right = distance(fresh, live) < TOLERANCE[dtype]
    note(FAILED, "vLLM died in a swap")
    try:
        swap(llm, base, adapter)
        whole = served_by(llm)
        swap_only_changes(llm, base=base, dtype=dtype)
        away = served_by(llm)
        swap_only_changes(llm, base=base, adapter=adapter, dtype=dtype)
        partial = served_by(llm)
    except MaterializeError as refusal:
        return RESTARTS if isinstance(refusal, RestartNeeded) and is_right else FAILED, f"{detail}; {one_line(refusal)}"
    if before.equal(fresh) or away.equal(fresh):
        return UNBUILT, "the other models compute the same"
    if not (whole.equal(fresh) and partial.equal(fresh)):
        return WRONG, f"{detail}: a swap of {'the changes' if whole.equal(fresh) else 'all tensors'} is no fresh start"
    if is_right:
        return SWAPS, detail
    if (of_base := distance(away, plain)) >= TOLERANCE[dtype]:
        return SWAPS_UNCOMPARED, f"{detail}, and {of_base:.2g} with no adapter"
    return WRONG, f"{detail}: the merged folder is not the live model"


def warm_up():
    """Import once what every child would. No model is run, as threads do not survive a fork."""
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm import LLM  # noqa: F401
    from vllm.model_executor.models import llama, mixtral, registry  # noqa: F401

    # To keep CUDA out of this process, vLLM would import itself again for each architecture that it has not seen.
    registry._run_in_subprocess = lambda inspect: inspect()


def summary(verdicts):
    """The last line, and whether the survey passed."""
    swaps, restarts, unbuilt = (verdicts.count(verdict) for verdict in (SWAPS, RESTARTS, UNBUILT))
    swaps += verdicts.count(SWAPS_UNCOMPARED)
    wrong = len(verdicts) - swaps - restarts - unbuilt
    line = f"{swaps} swap, {restarts} ask for a restart, {wrong} wrong, {unbuilt} not run"
    return line, swaps > 0 and wrong == unbuilt == 0
