"""One of two processes that train without RecordCallback, with it, and with it running out of memory in one of them.

Arguments: the base, a folder, and any of the keys of `PREPARE`. With DeepSpeed installed, also zero2 and zero3.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

from peft_materialize.trainer import RecordCallback


class ShardedTrainer(tf.Trainer):
    """accelerate sets FSDP up only on a GPU, so the model comes here sharded, and is gathered for saving."""

    def save_model(self, output_dir, _internal_call):
        state = self.model.state_dict()
        whole = {name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in state.items()}
        if self.args.should_save:
            self.model.save_pretrained(output_dir, state_dict=whole)

    def _wrap_model(self, model, *more, **options):
        return model


class Watching(TorchDispatchMode):
    """Notes each collective operation, and fails the n-th operation of any kind as an allocation would."""

    def __init__(self, collectives, fails_at):
        super().__init__()
        self.collectives, self.fails_at, self.count = collectives, fails_at, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        if self.count == self.fails_at:
            raise torch.OutOfMemoryError("as if")
        if "c10d" in func.namespace:
            self.collectives.append(str(func))
        return func(*args, **(kwargs or {}))


class WatchedRecord(RecordCallback):
    """With `fails`, the second rank runs out of memory while it records, each time at another place."""

    def __init__(self, fails):
        super().__init__()
        self.fails, self.collectives = fails and os.environ["RANK"] == "1", []

    def on_save(self, args, state, control, **trainer):
        with Watching(self.collectives, 7**state.global_step if self.fails else None):
            super().on_save(args, state, control, **trainer)


def layers_of(model):
    return model.base_model.model.model.layers


def fsdp1(model):
    policy = ModuleWrapPolicy([type(layers_of(model)[0])])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, use_orig_params=True, device_id=torch.device("cpu"))


def fsdp2(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in [*layers_of(model), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp2_by_columns(model):
    return fsdp2(model, shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))


def talking_attention(model):
    """As sequence parallelism does: each rank has whole weights, and the attention function needs the others."""
    sdpa = tf.AttentionInterface()["sdpa"]

    def attention(*arguments, **options):
        dist.all_reduce(torch.ones(1))
        return sdpa(*arguments, **options)

    tf.AttentionInterface.register("talking", attention)
    model.config._attn_implementation = "talking"
    return model


def talking_layer(model):
    """The same in a patched `forward`, where nothing shows it beforehand."""
    mlp = layers_of(model)[1].mlp
    forward = mlp.forward
    mlp.forward = lambda hidden: (dist.all_reduce(torch.ones(1)), forward(hidden))[1]
    return model


PREPARE = {
    "ddp": lambda model: model,
    "fsdp1": fsdp1,
    "fsdp2": fsdp2,
    "fsdp2-by-columns": fsdp2_by_columns,
    "talking-attention": talking_attention,
    "talking-layer": talking_layer,
}


def zero_config(stage):
    options = {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    return {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": stage, **options}}


def train(kind, base, folder, callbacks):
    arguments = tf.TrainingArguments(
        folder, max_steps=3, save_steps=1, logging_steps=1, learning_rate=0.03, per_device_train_batch_size=2,
        use_cpu=True, ddp_backend="gloo", report_to=[], save_only_model=True, max_grad_norm=0, optim="adamw_torch",
        deepspeed=zero_config(int(kind[-1])) if kind.startswith("zero") else None, disable_tqdm=True,
    )  # fmt: skip
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, task_type="CAUSAL_LM")
    model = get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    # PEFT saves neither of these.
    model.base_model.model.model.norm.requires_grad_()
    layers_of(model)[0].mlp.up_proj.requires_grad_()
    model = PREPARE.get(kind, PREPARE["ddp"])(model)
    data = [
        dict(input_ids=tokens, labels=tokens) for tokens in torch.randint(model.config.vocab_size, (12, 8)).tolist()
    ]
    if kind.startswith("fsdp"):
        arguments.remove_unused_columns = False
        trainer = ShardedTrainer(model, arguments, train_dataset=data, callbacks=callbacks)
        trainer.accelerator.prepare_model = lambda model, **_: model  # in place of wrapping it for DDP
    else:
        trainer = tf.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train()
    with torch.no_grad():
        logits = trainer.model.eval()(input_ids=torch.arange(24)[None]).logits
    if os.environ["RANK"] == "0":
        torch.save(logits, Path(folder, "logits.pt"))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    base, folder, *kinds = sys.argv[1:]
    for kind in kinds:
        recorded = WatchedRecord(fails=False)
        runs = {"plain": [], "recorded": [recorded], "failing": [WatchedRecord(fails=True)]}
        losses = {name: train(kind, base, f"{folder}/{kind}/{name}", callbacks) for name, callbacks in runs.items()}
        if os.environ["RANK"] == "0":
            Path(folder, kind, "seen.json").write_text(json.dumps(losses | {"collectives": recorded.collectives}))
    dist.barrier()
    os._exit(0)
