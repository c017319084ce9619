"""PEFT itself, and transformers' Trainer and TRL, which save through it."""

from .format import TrainerFormat

FORMAT = TrainerFormat(weights=("adapter_model.safetensors", "adapter_model.bin"), homes={"": ("",)})
