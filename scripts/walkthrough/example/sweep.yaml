base: HuggingFaceTB/SmolLM2-135M-Instruct
vllm-args: --dtype float32 --max-model-len 256 --enforce-eager --kv-cache-memory-bytes 1G
evaluations:
  new: >-
    lm_eval --model local-completions --batch_size 64
    --model_args base_url={url}/completions,model={model},add_bos_token=True,max_length=1000000
    --include_path tasks --tasks letters --log_samples --output_path {results}
  old: >-
    inspect eval sums.py --model vllm/{model} --model-base-url {url} --temperature 0 --max-tokens 16
    --log-dir {results}
