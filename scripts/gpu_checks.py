"""The checks of `scripts/test --gpu`. They need no network, no vLLM and no pytest, and end within eight minutes.

`--device cpu` rehearses them on a machine without a GPU. That tests the checks themselves, and proves nothing of a GPU.
"""

import argparse
import faulthandler
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[1]
TIME_LIMIT_SECONDS = 470
faulthandler.dump_traceback_later(TIME_LIMIT_SECONDS, exit=True)  # says where it hung, and exits with 1
os.environ |= dict(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", USE_HUB_KERNELS="0")
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # without it, two equal training runs may differ
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "scripts" / "bench")]

try:
    import models
    import torch
    import torch.distributed.checkpoint as dcp
    import transformers as tf
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
    from safetensors.torch import load_file
    from support import tiny_models

    from peft_materialize import materialize
    from peft_materialize.common.locations.location import LocalFolder
    from peft_materialize.common.options.recipe import HowToRun
    from peft_materialize.merge.inputs.base import open_base
    from peft_materialize.merge.inputs.loading import load_model
    from peft_materialize.trainer import RecordCallback
except ImportError as error:
    sys.exit(f"error: {sys.executable} lacks {error.name}\nhint: set PYTHON to an environment with our dependencies")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def lora(**options):
    return LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | options)


class Trained:
    """A tiny base and an adapter in `folder`, with the logits of the base and of the live PEFT model on the CPU."""

    def __init__(self, folder, family="llama", config=None, **sizes):
        self.folder = folder
        self.family = family
        self.base = tiny_models.save_base(family, folder / "base", **sizes)
        self.adapter = folder / "adapter"
        model = tiny_models.load_base(family, self.base)
        self.base_logits = tiny_models.logits(model)
        self.live = tiny_models.save_adapter(model, config or lora(), self.adapter)
        self.live_logits = tiny_models.logits(self.live)

    def merge(self, name, **options):
        inputs = {} if "model" in options else {"adapter": self.adapter}
        return materialize(self.base, output=self.folder / name, **inputs | options)

    def assert_is_live_model(self, result, tolerance):
        """Compare as a share of the adapter's effect on the logits, with the output loaded by plain transformers."""
        logits = tiny_models.logits(tiny_models.load_base(self.family, result.path))
        error = float((logits - self.live_logits).norm() / (self.base_logits - self.live_logits).norm())
        assert error < tolerance, f"{result.path.name} is off by {error:.3g} of the adapter's effect"


def check_device(folder, device, options):
    """--device gives the live model, for each kind of kernel"""
    cases = {
        "lora": ("llama", lora(target_modules="all-linear")),
        "dora": ("llama", lora(use_dora=True)),
        "embedding": ("llama_tied", lora(target_modules=["embed_tokens"])),
        "conv1d": ("gpt2", lora(target_modules=["c_attn"], fan_in_fan_out=True)),
        "experts": ("qwen3_moe", lora(target_parameters=EXPERTS)),
    }
    for name, (family, config) in cases.items():
        trained = Trained(folder / name, family, config)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        trained.assert_is_live_model(trained.merge("fp32", device=device, dtype="float32"), 1e-3)
        if device == "cuda":
            assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated(), "the GPU computed nothing"
        trained.assert_is_live_model(trained.merge("bf16", device=device), 0.04)
        trained.assert_is_live_model(trained.merge("stochastic", device=device, rounding="stochastic"), 0.08)


def check_device_maps(folder, device, options):
    """--device-map and --max-memory pass --verify, also with the model split over devices"""
    trained = Trained(folder, config=lora(target_modules=["q_proj", "down_proj", "lm_head"]), num_hidden_layers=12)
    base = open_base(LocalFolder(trained.base))
    half = 2 * sum(source.numel for source in base.tensors.values())  # of its bytes in fp32
    maps = {"one device": dict(device_map=device), "auto": dict(device_map="auto")}
    splits = {}
    if device == "cuda":
        splits["a GPU and the CPU"] = {0: half, "cpu": 10**9}
    if device == "cuda" and torch.cuda.device_count() > 1:
        splits["two GPUs"] = {0: half, 1: 10**9}
    for name, limits in splits.items():
        model = load_model(base, base.config, HowToRun(device_map="sequential", max_memory=limits))
        assert len({parameter.device for parameter in model.parameters()}) == 2, f"it was not split over {name}"
        maps[name] = dict(device_map="sequential", max_memory=limits)
    for name, flags in maps.items():
        result = trained.merge(name, verify=True, strict=True, dtype="float32", **flags)
        trained.assert_is_live_model(result, 1e-3)
    return f"ran with {', '.join(maps)}"


def train_in_bf16_autocast(base, output, device, callbacks):
    tf.set_seed(0, deterministic=True)
    model = tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    arguments = tf.TrainingArguments(
        str(output), max_steps=3, save_steps=1, learning_rate=0.02, per_device_train_batch_size=2, bf16=True,
        use_cpu=device == "cpu", report_to=[], disable_tqdm=True, logging_strategy="no",
    )  # fmt: skip
    arguments._n_gpu = min(arguments.n_gpu, 1)  # on a node with several, Trainer would use DataParallel
    data = [dict(input_ids=list(range(start, start + 40)), labels=list(range(start, start + 40))) for start in range(8)]
    live = get_peft_model(model, lora(task_type="CAUSAL_LM", lora_dropout=0.1))
    trainer = tf.Trainer(live, arguments, train_dataset=data, callbacks=callbacks)
    trainer.remove_callback(tf.PrinterCallback)
    try:
        trainer.train()
    finally:
        torch.use_deterministic_algorithms(False)
    assert next(live.parameters()).device.type == device
    return output / "checkpoint-3"


def check_record(folder, device, options):
    """RecordCallback under bf16 autocast changes no bit of training, and its record passes --verify"""
    base = tiny_models.save_base("llama", folder / "base", hidden_size=64)
    plain = train_in_bf16_autocast(base, folder / "plain", device, [])
    recorded = train_in_bf16_autocast(base, folder / "recorded", device, [RecordCallback()])
    adapters = [load_file(checkpoint / "adapter_model.safetensors") for checkpoint in (plain, recorded)]
    torch.testing.assert_close(*adapters, rtol=0, atol=0)
    report = materialize(base, recorded, folder / "merged", verify=True, strict=True).manifest["logits"]
    assert report["reference"] == "trainer", "the record has no logits"
    return f"the KL to the record is {report['kl_ratio']:.2g} of the base's"


def check_saved_from_device(folder, device, options):
    """pickles and distributed checkpoints that were saved from the device merge"""
    trained = Trained(folder)
    live = trained.live.to(device)
    (trained.adapter / "adapter_model.safetensors").unlink()
    torch.save(get_peft_model_state_dict(live), trained.adapter / "adapter_model.bin")
    trained.assert_is_live_model(trained.merge("from-adapter", dtype="float32"), 1e-3)

    state = live.merge_and_unload().state_dict()
    (folder / "pickle").mkdir()
    torch.save(state, folder / "pickle" / "pytorch_model.bin")
    dcp.save({"model": state}, checkpoint_id=folder / "shards", no_dist=True)
    for name in ("pickle", "shards"):
        trained.assert_is_live_model(trained.merge(f"from-{name}", model=folder / name), 1e-3)


def check_scaling(folder, device, options):
    """a merge gives the same bytes on any number of cores"""
    config, shapes = models.describe(options.model)
    models.write_base(folder / "base", config, models.stored_tensors(shapes, nf4=False))
    models.write_adapter(folder / "adapter", config, shapes)
    time.sleep(2)  # the digest of a file that has only just been written is not remembered
    cores = sorted(os.sched_getaffinity(0))

    def timed_merge(core_count, *flags):
        command = [sys.executable, "-m", "peft_materialize", "--base", folder / "base", "--adapter", folder / "adapter"]
        command += ["--output", folder / "merged", "--quiet", *flags]
        began = time.monotonic()
        subprocess.run(
            command,
            check=True,
            stdout=subprocess.DEVNULL,
            preexec_fn=lambda: os.sched_setaffinity(0, cores[:core_count]),
        )
        seconds = time.monotonic() - began
        files = json.loads((folder / "merged" / "merge_manifest.json").read_text())["files"]
        shutil.rmtree(folder / "merged")
        return seconds, files

    _, expected = timed_merge(len(cores))  # hashes the base, and brings it into the page cache
    lines = [f"seconds to merge the model {options.model!r} into {folder.parent}:"]
    for count in sorted({min(count, len(cores)) for count in (1, 2, 4, 8, 16, 32)}):
        seconds, files = timed_merge(count)
        assert files == expected, f"{count} cores give other bytes than {len(cores)}"
        lines.append(f"{seconds:6.2f} on {count} of {len(cores)} cores")
    if device == "cuda":
        seconds, _ = timed_merge(len(cores), "--device", "cuda")
        lines.append(f"{seconds:6.2f} with --device cuda")
    return "\n      ".join(lines)


CHECKS = [check_device, check_device_maps, check_record, check_saved_from_device, check_scaling]


def why_no_gpu():
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} in {sys.executable} is built without CUDA"
    if not torch.cuda.is_available():
        return f"torch finds no GPU (CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES', 'not set')})"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--model", choices=models.KINDS, default="1.6gb", help="the model that is timed")
    options = parser.parse_args()
    if options.device == "cpu":
        print("a rehearsal on the CPU, which proves nothing of a GPU")
    elif cause := why_no_gpu():
        sys.exit(f"error: nothing was checked, as {cause}\nhint: run it on a GPU node, with PYTHON set to its Python")
    else:
        print(f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, torch {torch.__version__}")
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()

    failures = 0
    for check in CHECKS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MATERIALIZE_CACHE"] = str(Path(scratch, "cache"))
            try:
                figures = check(Path(scratch), options.device, options)
            except Exception:
                failures += 1
                print(f"FAIL  {check.__doc__}\n{traceback.format_exc()}", flush=True)
                continue
        print(f"ok    {check.__doc__} ({time.monotonic() - began:.0f} s)", flush=True)
        if figures:
            print(f"      {figures}", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
