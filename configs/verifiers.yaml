# GSM8K in verifiers, on one vLLM server. Needs verifiers and its gsm8k taskset.
#   materialize sweep --config configs/verifiers.yaml --base BASE --checkpoints RUN --results OUT
# By default vf-eval uploads its results, and uses a hosted model and a hosted sandbox. These flags turn all three off.
# It uses the chat route, so the model needs a chat template. The server applies that, with its BOS.
serve: true
include-base: true
evaluations:
  verifiers: >-
    vf-eval gsm8k --no-push --model {model} --client.base-url {url} --client.api-key-var VLLM_API_KEY
    --env.agent.runtime.type subprocess --env.agent.harness.id null --output-dir {results} --run.name run
