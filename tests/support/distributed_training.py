"""One of two processes that train with and without RecordCallback. Arguments: ddp or fsdp, the base, a folder."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from peft_materialize.trainer import RecordCallback


class ShardedTrainer(tf.Trainer):
    """accelerate sets FSDP up only on a GPU, so the model comes here sharded, and is gathered for saving."""

    def save_model(self, output_dir, _internal_call):
        self._save(output_dir, {name: value.full_tensor() for name, value in self.model.state_dict().items()})

    def _save(self, output_dir, state_dict):
        if self.args.should_save:
            super()._save(output_dir, state_dict)


def train(kind, base, folder, callbacks):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, task_type="CAUSAL_LM")
    model = get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    arguments = tf.TrainingArguments(
        folder, max_steps=3, save_steps=1, logging_steps=1, learning_rate=0.03, per_device_train_batch_size=2,
        use_cpu=True, ddp_backend="gloo", report_to=[], save_only_model=True, max_grad_norm=0, optim="adamw_torch",
    )  # fmt: skip
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for module in [*model.base_model.model.model.layers, model]:
            fully_shard(module, mesh=mesh)
    data = [dict(input_ids=tokens, labels=tokens) for tokens in torch.randint(96, (12, 8)).tolist()]
    trainer = (ShardedTrainer if kind == "fsdp" else tf.Trainer)(
        model, arguments, train_dataset=data, callbacks=callbacks
    )
    if kind == "fsdp":
        trainer.accelerator.prepare_model = lambda model, **_: model  # in place of wrapping it for DDP
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    kind, base, folder = sys.argv[1:]
    losses = [train(kind, base, f"{folder}/plain", []), train(kind, base, f"{folder}/recorded", [RecordCallback()])]
    if os.environ["RANK"] == "0":
        Path(folder, "losses.json").write_text(json.dumps(losses))
    torch.distributed.barrier()
    os._exit(0)
