# GSM8K in Inspect, on one vLLM server. Needs pip install inspect-ai inspect-evals openai.
#   materialize sweep --config configs/inspect.yaml --base BASE --checkpoints RUN --results OUT
# It uses the chat route, so the model needs a chat template. The server applies that, with its BOS.
serve: true
include-base: true
evaluations:
  inspect: >-
    inspect eval inspect_evals/gsm8k --model vllm/{model} --model-base-url {url} --temperature 0
    --log-dir {results} --display plain
