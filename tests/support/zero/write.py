"""Writes the checkpoints in this folder with DeepSpeed itself, on three CPU processes. The tests only read them.

    pip install --no-deps --no-build-isolation deepspeed==0.20.4 hjson py-cpuinfo ninja einops msgpack
    DS_ACCELERATOR=cpu torchrun --master-addr 127.0.0.1 --nproc-per-node 3 tests/support/zero/write.py

Each checkpoint has `converted.safetensors` beside it: what DeepSpeed's own converter makes of it. No size divides by
three, so every partition is padded.
"""

import shutil
from pathlib import Path

import deepspeed
import torch
import transformers as tf
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

HERE = Path(__file__).parent
SIZES = dict(vocab_size=23, hidden_size=8, intermediate_size=10, num_hidden_layers=1, num_attention_heads=2)
# name -> the stage, the precision, whether it is a LoRA, and whether the frozen weights are left out
RUNS = {
    "full-1": (1, "fp32", False, False),
    "full-2": (2, "bf16", False, False),
    "full-3": (3, "bf16", False, False),
    "lora-2": (2, "bf16", True, False),
    "lora-3": (3, "bf16", True, False),
    "lora-3-trained-only": (3, "bf16", True, True),
}


def base():
    torch.manual_seed(0)
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, tie_word_embeddings=True)).bfloat16()


def train(name, stage, precision, is_lora, trained_only):
    model = base().float()
    if is_lora:
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "up_proj"]))
    else:
        model.model.norm.weight.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained[::2]}, {"params": trained[1::2], "weight_decay": 0}], lr=0.03)
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero |= {"stage3_param_persistence_threshold": 0, "sub_group_size": 60} if stage == 3 else {}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": precision == "bf16"}, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in range(2):
        tokens = torch.arange(8)[None] + torch.distributed.get_rank()
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    folder = HERE / name / "checkpoint-2"
    engine.save_checkpoint(folder, exclude_frozen_parameters=trained_only)
    if torch.distributed.get_rank() == 0:
        if is_lora:  # under ZeRO-3, this leaves tensors of size 0
            model.save_pretrained(folder, save_embedding_layers=False)
        converted = get_fp32_state_dict_from_zero_checkpoint(folder)
        save_file({key: value.clone() for key, value in converted.items()}, folder.parent / "converted.safetensors")
        for litter in ("zero_to_fp32.py", "zero_to_torch.py", "README.md"):
            (folder / litter).unlink(missing_ok=True)
    torch.distributed.barrier()


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    if torch.distributed.get_rank() == 0:
        for name in RUNS:
            shutil.rmtree(HERE / name, ignore_errors=True)
        base().save_pretrained(HERE / "base")
    torch.distributed.barrier()
    for name, settings in RUNS.items():
        train(name, *settings)
