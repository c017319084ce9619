# For RL and other training with small learning rates, whose change bf16 would round away.
# Serve the result with vLLM's --dtype float32.
dtype: float32
verify: true
