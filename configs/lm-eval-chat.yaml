# GSM8K in lm-eval for a chat model, on one vLLM server. Needs pip install 'lm-eval[api]'.
#   materialize sweep --config configs/lm-eval-chat.yaml --base BASE --checkpoints RUN --results OUT
# The server applies the model's chat template, with its BOS, and nothing cuts the prompt.
# lm-eval's own limit is 256 new tokens. A model that thinks first may need more than the 2,048 given here.
serve: true
include-base: true
evaluations:
  lm-eval: >-
    lm_eval --model local-chat-completions
    --model_args base_url={url}/chat/completions,model={model},num_concurrent=32
    --apply_chat_template --gen_kwargs max_gen_toks=2048
    --tasks gsm8k --log_samples --output_path {results}
