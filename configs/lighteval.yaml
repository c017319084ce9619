# GSM8K in lighteval, on one vLLM server. Needs our extra lighteval, and in an environment of its own:
#   pip install 'lighteval[litellm]' 'litellm<1.81' 'transformers<5' 'datasets<4.2' 'xxhash<4'
# Then:
#   materialize sweep --config configs/lighteval.yaml --base BASE --checkpoints RUN --results OUT
# lighteval always caches answers by the model's name, so each row gets a cache of its own.
# It uses the chat route, so the model needs a chat template. The server applies that, with its BOS.
serve: true
include-base: true
evaluations:
  lighteval: >-
    lighteval endpoint litellm
    model_name=hosted_vllm/{model},provider=hosted_vllm,base_url={url},api_key=EMPTY,cache_dir={results}/cache
    gsm8k --save-details --output-dir {results}
