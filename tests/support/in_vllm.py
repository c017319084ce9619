"""Runs in vLLM's environment. Each job of a JSON list starts a model, does its swaps, and records the scores.

One process takes several jobs, since importing vLLM costs more than starting a tiny model.
"""

import gc
import json
import sys
from pathlib import Path


def scores(llm, job):
    from vllm import SamplingParams

    def following(prompt):
        [generated] = llm.generate(prompt, SamplingParams(max_tokens=3, temperature=0, logprobs=0, ignore_eos=True))
        return [best.logprob for step in generated.outputs[0].logprobs for best in step.values()]

    prompt = {"prompt_token_ids": job["tokens"]}
    # Scoring a prompt bypasses the prefix cache, and generating uses it.
    [scored] = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = zip(scored.prompt_logprobs[1:], job["tokens"][1:], strict=True)
    result = {"prompt": [step[token].logprob for step, token in pairs], "following": following(prompt)}
    if "image" in job:
        from PIL import Image

        result["image"] = following({"prompt": job["caption"], "multi_modal_data": {"image": Image.open(job["image"])}})
    return result


def run(job):
    """A swap is an adapter, or keywords. Its `faults` are a kind and a count for support.vllm_faults."""
    from vllm import LLM

    from peft_materialize import MaterializeError
    from peft_materialize.vllm import swap

    try:
        llm = LLM(job["model"], **job["options"])
    except MaterializeError as refusal:
        return [{"error": str(refusal)}]
    results = [scores(llm, job)]
    for step in job.get("swaps", []):
        error, keywords = None, step if isinstance(step, dict) else {"adapter": step}
        if faults := keywords.pop("faults", None):
            from support.vllm_faults import plan_faults

            plan_faults(*faults)
        try:
            swap(llm, job["base"], **keywords)
        except MaterializeError as refusal:
            error = str(refusal)
        results.append(scores(llm, job) | {"error": error})
    llm.llm_engine.engine_core.shutdown()
    return results


def main(jobs, output):
    from vllm.model_executor.models import registry

    # To keep CUDA out of this process, vLLM would import itself again for each architecture that it has not seen.
    registry._run_in_subprocess = lambda inspect: inspect()
    results = []
    for job in jobs:
        results.append(run(job))
        gc.collect()
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
