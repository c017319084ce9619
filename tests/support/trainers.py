"""Short runs of transformers' Trainer."""

import torch
import transformers as tf
from peft import get_peft_model
from tokenizers import pre_tokenizers

from support.cases import lora


def settings(folder, **more):
    steps = dict(max_steps=3, save_steps=1, logging_steps=1, per_device_train_batch_size=2, learning_rate=0.02)
    return dict(output_dir=str(folder), use_cpu=True, bf16=False, report_to=[], disable_tqdm=True) | steps | more


def tokenizer_of(base):
    tokenizer = tf.AutoTokenizer.from_pretrained(base, pad_token="t1", eos_token="t2")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def load(base, **options):
    return tf.AutoModelForCausalLM.from_pretrained(base, **{"dtype": torch.float32} | options)


def plain_trainer(base, folder, callbacks, model=None, config=None, **more):
    model = get_peft_model(model or load(base), config or lora(task_type="CAUSAL_LM", lora_dropout=0.1))
    data = [dict(input_ids=list(range(seed, seed + 40)), labels=list(range(seed, seed + 40))) for seed in range(8)]
    arguments = tf.TrainingArguments(**settings(folder, **more))
    return tf.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer_of(base), callbacks=callbacks)
