# A weights file with no adapter_config.json: merge its attention layers alone.
lora-alpha: 32
target-modules: [q_proj, v_proj]
