# GSM8K in lm-eval, on one vLLM server. Needs pip install 'lm-eval[api]'.
#   materialize sweep --config configs/lm-eval.yaml --base BASE --checkpoints RUN --results OUT
serve: true
include-base: true
evaluations:
  lm-eval: >-
    lm_eval --model local-completions --model_args base_url={url}/completions,model={model},tokenizer={tokenizer},num_concurrent=32
    --tasks gsm8k --log_samples --output_path {results}
