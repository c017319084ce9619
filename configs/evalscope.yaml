# GSM8K in EvalScope, on one vLLM server. Needs pip install evalscope.
#   materialize sweep --config configs/evalscope.yaml --base BASE --checkpoints RUN --results OUT
# It uses the chat route, so the model needs a chat template. The server applies that, with its BOS.
serve: true
include-base: true
evaluations:
  evalscope: >-
    evalscope eval --eval-type openai_api --model {model} --model-id model --api-url {url} --api-key EMPTY
    --datasets gsm8k --work-dir {results}
