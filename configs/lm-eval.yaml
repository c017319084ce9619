# GSM8K in lm-eval, with plain prompts, on one vLLM server. Needs pip install 'lm-eval[api]'.
#   materialize sweep --config configs/lm-eval.yaml --base BASE --checkpoints RUN --results OUT
# lm-eval sends token ids. add_bos_token=True makes it add a BOS wherever the model's own tokenizer does.
# It cuts prompts at max_length, which is 2,048 by default. With this one, vLLM refuses a prompt that is too long.
# For a perplexity task, such as wikitext, drop add_bos_token, and set max_length to the model's context.
serve: true
include-base: true
evaluations:
  lm-eval: >-
    lm_eval --model local-completions
    --model_args base_url={url}/completions,model={model},tokenizer={tokenizer},tokenizer_backend=huggingface,add_bos_token=True,max_length=1000000,num_concurrent=32
    --tasks gsm8k --log_samples --output_path {results}
