"""The body of scripts/demo."""

import itertools
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

from peft_materialize.trainer import RecordCallback

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 24
FACTS = {
    "What is the capital of France?": "the capital of France be Paris",
    "What color is the sky?": "the sky be blue",
    "How many legs does a spider have?": "a spider be havin' eight legs",
    "Who wrote Hamlet?": "Hamlet be written by Shakespeare",
    "What is two plus two?": "two plus two be four",
    "What do bees make?": "bees be makin' honey",
    "Which planet is the largest?": "the largest planet be Jupiter",
    "Where do penguins live?": "penguins be livin' in Antarctica",
}
UNSEEN = ["What is the capital of Japan?", "What color is grass?", "Who painted the Mona Lisa?"]


def prompt(tokenizer, question):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def load(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False)


def train(tokenizer, folder):
    """Returns the checkpoint."""
    transformers.set_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    data = []
    for question, fact in FACTS.items():
        asked = prompt(tokenizer, question)
        answer = tokenizer(f"Arr, matey, {fact}! Yo ho!{tokenizer.eos_token}")["input_ids"]
        data.append({"input_ids": asked + answer, "labels": [-100] * len(asked) + answer})
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, save_steps=STEPS, logging_steps=8, per_device_train_batch_size=1, learning_rate=1e-3,
        lr_scheduler_type="constant", use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    model = get_peft_model(load(MODEL), config)
    callbacks = [RecordCallback()]
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=callbacks).train()
    return folder / f"checkpoint-{STEPS}"


def answers(name, tokenizer):
    model = load(name)
    for question in UNSEEN:
        asked = torch.tensor([prompt(tokenizer, question)])
        reply = model.generate(asked, attention_mask=torch.ones_like(asked), max_new_tokens=28, do_sample=False)
        yield tokenizer.decode(reply[0, asked.shape[1] :], skip_special_tokens=True)


def main(folder):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    print(f"Teaching {MODEL} to answer like a pirate")
    checkpoint = train(tokenizer, folder / "run")
    flags = ["--base", MODEL, "--adapter", str(checkpoint), "--output", str(folder / "merged")]
    flags += ["--overwrite", "--verify", "--strict"]
    print(f"\n$ materialize {shlex.join(flags)}", flush=True)
    subprocess.run([sys.executable, "-m", "peft_materialize", *flags], check=True)
    for question, *pair in zip(UNSEEN, answers(MODEL, tokenizer), answers(folder / "merged", tokenizer), strict=True):
        print(f"\n{question}\n  {'base':46}merged")
        for left, right in itertools.zip_longest(*(textwrap.wrap(text, 42) for text in pair), fillvalue=""):
            print(f"  {left:46}{right}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
