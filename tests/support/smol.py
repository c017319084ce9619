"""A real model, with adapters that differ in their targets."""

import torch
import transformers as tf
from huggingface_hub import snapshot_download

from support.cases import lora
from support.tiny_models import save_adapter

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smol_folder():
    return snapshot_download(
        SMOL, allow_patterns=["*.json", "*.txt", "*.md", "model.safetensors"], ignore_patterns="*/*"
    )


def load(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def smol_adapter(path, targets=("q_proj", "v_proj", "down_proj"), std=0.03):
    """Returns the live model."""
    return save_adapter(load(smol_folder()), lora(target_modules=list(targets)), path, std)
