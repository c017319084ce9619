"""One of two processes that train without RecordCallback, with it, and with it failing in one of them.

Arguments: the base, a folder, and any of ddp, fsdp1, fsdp2 and, if DeepSpeed is installed, zero2 and zero3.
"""

import json
import os
import sys
from pathlib import Path

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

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


def fail_while_recording(*_):
    if os.environ["RANK"] == "1" and not torch.is_grad_enabled():
        raise torch.OutOfMemoryError("as if")


def train(kind, base, folder, callbacks, fails=False):
    zero = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": int(kind[-1].replace("p", "0"))}}
    zero["zero_optimization"] |= {
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    arguments = tf.TrainingArguments(
        folder, max_steps=3, save_steps=1, logging_steps=1, learning_rate=0.03, per_device_train_batch_size=2,
        use_cpu=True, ddp_backend="gloo", report_to=[], save_only_model=True, max_grad_norm=0, optim="adamw_torch",
        deepspeed=zero if kind.startswith("zero") else None, disable_tqdm=True,
    )  # fmt: skip
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, task_type="CAUSAL_LM")
    model = get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    layers = model.base_model.model.model.layers
    model.base_model.model.model.norm.requires_grad_()  # which PEFT does not save
    if fails:
        layers[0].mlp.register_forward_hook(fail_while_recording)
    if kind == "fsdp2":
        mesh = init_device_mesh("cpu", (2,))
        for module in [*layers, model]:
            fully_shard(module, mesh=mesh)
    if kind == "fsdp1":
        policy = ModuleWrapPolicy([type(layers[0])])
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, use_orig_params=True, device_id=torch.device("cpu")
        )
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
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    base, folder, *kinds = sys.argv[1:]
    for kind in kinds:
        losses = {
            name: train(
                kind, base, f"{folder}/{kind}/{name}", [RecordCallback()] * (name != "plain"), name == "failing"
            )
            for name in ("plain", "recorded", "failing")
        }
        if os.environ["RANK"] == "0":
            Path(folder, kind, "losses.json").write_text(json.dumps(losses))
    torch.distributed.barrier()
    os._exit(0)
