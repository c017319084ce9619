# A multiple-choice task in lm-eval for a chat model, on one vLLM server. Needs pip install 'lm-eval[api]'.
#   materialize sweep --config configs/lm-eval-chat-choices.yaml --base BASE --checkpoints RUN --results OUT
# The chat route gives no log-probabilities of a prompt, so lm-eval applies the template itself.
# The template writes the BOS, and add_bos_token=True would add a second one.
serve: true
include-base: true
evaluations:
  lm-eval: >-
    lm_eval --model local-completions
    --model_args base_url={url}/completions,model={model},tokenizer={tokenizer},tokenizer_backend=huggingface,max_length=1000000,num_concurrent=32
    --apply_chat_template
    --tasks arc_challenge --log_samples --output_path {results}
