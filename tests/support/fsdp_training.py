"""Two real FSDP processes train tiny models for a step, and save them as each trainer does.

    fsdp_training.py FOLDER RANK

FOLDER has a base for each family. Each run's folder also gets `logits.pt`, from the sharded model itself.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as tf
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import Shard

from support.tiny_models import VOCAB, load_base, logits

ROOT, RANK = Path(sys.argv[1]), int(sys.argv[2])


def train(model, name):
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 0.01)
    for _ in range(2):
        ids = torch.randint(VOCAB, (2, 8), generator=torch.Generator().manual_seed(RANK))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    (ROOT / name).mkdir(exist_ok=True)
    live = logits(model)
    if RANK == 0:
        torch.save(live, ROOT / name / "logits.pt")
    return optimizer


def save_as_verl(model, name, config):
    (actor := ROOT / name / "global_step_2" / "actor").mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), actor / f"model_world_size_2_rank_{RANK}.pt")
    if RANK == 0:
        config.save_pretrained(actor / "huggingface")
        tf.AutoTokenizer.from_pretrained(config.name_or_path).save_pretrained(actor / "huggingface")
        if hasattr(model, "peft_config"):
            (actor / "lora_train_meta.json").write_text(
                json.dumps({"r": 3, "lora_alpha": 12, "task_type": "CAUSAL_LM"})
            )


def fsdp2(name, family, adapter=None, change=lambda model: None, mesh=(2,), **options):
    torch.manual_seed(0)
    model = load_base(family, ROOT / family)
    change(model)
    config, model = model.config, get_peft_model(model, adapter) if adapter else model
    names = ("ddp", "fsdp")[-len(mesh) :]
    fully_shard(model, mesh=dist.init_device_mesh("cpu", mesh, mesh_dim_names=names), **options)
    optimizer = train(model, name)
    model.reshard()
    save_as_verl(model, name, config)
    state = get_peft_model_state_dict(model) if adapter else model.state_dict()
    dcp.save({"model": state}, checkpoint_id=ROOT / name / "checkpoint-2" / "pytorch_model_fsdp_0")
    dcp.save({"model": state, "optimizer": optimizer.state_dict()}, checkpoint_id=ROOT / name / "with-optimizer")


def fsdp1(name, family):
    plain = load_base(family, ROOT / family)
    model = FullyShardedDataParallel(plain, device_id=torch.device("cpu"))
    train(model, name)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        save_as_verl(model, name, plain.config)
        dcp.save({"model": model.state_dict()}, checkpoint_id=ROOT / name / "checkpoint-2" / "pytorch_model_fsdp_0")


def lora(**options):
    return LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "down_proj"], **options)  # 3 rows shard unevenly


dist.init_process_group("gloo", init_method=(ROOT / "rendezvous").as_uri(), rank=RANK, world_size=2)
fsdp2("full", "llama")
fsdp2("tied", "llama_tied", change=lambda model: model.resize_token_embeddings(VOCAB + 3))
if RANK == 0:  # a run that has added rows saves its tokenizer
    tf.AutoTokenizer.from_pretrained(ROOT / "llama_tied").save_pretrained(ROOT / "tied" / "checkpoint-2")
fsdp2("experts", "qwen3_moe")
fsdp2("columns", "llama", shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))
fsdp2("replicated", "llama", mesh=(2, 1))
fsdp2("lora", "llama", lora())
fsdp2("lora-and-more", "llama", lora(modules_to_save=["lm_head"]), lambda model: model.model.norm.weight.data.mul_(2))
fsdp1("fsdp1", "llama")
dist.destroy_process_group()
