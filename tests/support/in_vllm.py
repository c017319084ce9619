"""Runs in vLLM's environment: start a model, do each step of a JSON job, and record the log-probabilities."""

import json
import sys
from pathlib import Path


def main(job, output):
    from vllm import LLM, SamplingParams

    from peft_materialize import MaterializeError
    from peft_materialize.vllm import swap

    llm = LLM(job["model"], **job["options"])

    def scores():
        prompt = {"prompt_token_ids": job["tokens"]}
        [scored] = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
        # Scoring a prompt bypasses the prefix cache, and generating uses it.
        [generated] = llm.generate(prompt, SamplingParams(max_tokens=3, temperature=0, logprobs=0))
        pairs = zip(scored.prompt_logprobs[1:], job["tokens"][1:], strict=True)
        following = [[token, best.logprob] for step in generated.outputs[0].logprobs for token, best in step.items()]
        return {"prompt": [step[token].logprob for step, token in pairs], "following": following}

    results = [scores()]
    for adapter in job.get("swaps", []):
        error = None
        try:
            swap(llm, job["base"], adapter)
        except MaterializeError as refusal:
            error = str(refusal)
        results.append(scores() | {"error": error})
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
