"""The figures of docs/serving.md, against vLLM's server on the CPU: swap.py [restart] [large] [pause] [speed]"""

import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import models
from support.cases import edit_json
from support.serving import beside_vllm
from support.vllm_env import SMALL, as_flags, vllm_bin, vllm_environ

from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.memory import new_buffer
from peft_materialize.common.files.sink import MemorySink
from peft_materialize.common.progress import Progress, in_parallel
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.serve.client import Client
from peft_materialize.serve.merges import open_for_serving
from peft_materialize.serve.refusals import Unreachable
from peft_materialize.serve.vllm.audit import ServingFacts
from peft_materialize.serve.vllm.launcher.dry_run import check_before_start

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Running:
    """A server, from its start until it has given a first token."""

    def __init__(self, process, port, log):
        self.process, self.client = psutil.Process(process.pid), Client(f"http://127.0.0.1:{port}/v1")
        while process.poll() is None:
            with suppress(Unreachable):
                self.generate()
                return
            time.sleep(0.1)
        sys.exit(f"vLLM did not start:\n{log.read_text()}")

    @property
    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:4]) for process in self.processes)

    def generate(self, prompts=1, tokens=1, **more):
        body = dict(prompt=[[5 + number] * 4 for number in range(prompts)], max_tokens=tokens, ignore_eos=True)
        self.client.call("/v1/completions", body | {"temperature": 0} | more)

    def timed(self, work):
        """Wall seconds, and the server's CPU seconds."""
        cpu, began = self.cpu_seconds(), time.monotonic()
        work()
        return time.monotonic() - began, self.cpu_seconds() - cpu

    def swap(self, adapter):
        return self.timed(lambda: (self.client.swap({"adapter": str(adapter)}), self.generate()))


@contextmanager
def running(folder, command):
    """`command(port)` starts a server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = vllm_environ(MATERIALIZE_CACHE=folder / "cache", VLLM_CPU_KVCACHE_SPACE=1)
    arguments = [*command(port), *as_flags(SMALL)]
    log = folder / f"{port}.log"
    with log.open("w") as output, subprocess.Popen(arguments, env=env, stdout=output, stderr=output) as process:
        try:
            yield Running(process, port, log)
        finally:
            process.terminate()


def ours(folder, base, *flags):
    flags = ["--base", base, "--allow-adapters", folder, *flags]
    return running(folder, lambda port: beside_vllm("serve", "--port", port, *flags, "--"))


def plain_vllm(model, port):
    return [vllm_bin() / "vllm", "serve", model, "--host=127.0.0.1", f"--port={port}"]


def medians(rows):
    return tuple(map(median, zip(*rows, strict=True)))


def shown(times):
    return f"{times[0]:.2f} s ({times[1]:.2f} CPU s)"


def smol_checkpoints(folder, name, targets, count):
    """Each with its tokenizer, as Trainer saves them."""
    from support.smol import smol_folder
    from transformers import AutoTokenizer

    base = Path(smol_folder())
    tokenizer, tensors = AutoTokenizer.from_pretrained(base), read_tensors(LocalFile(base / "model.safetensors"))
    shapes = {name: tensor.shape for name, tensor in tensors.items() if name.split(".")[-2] in targets}
    paths = [folder / f"{name}-{number}" for number in range(count)]
    for path in paths:
        models.write_adapter(path, {}, shapes)
        tokenizer.save_pretrained(path)
    return str(base), paths


def restart(folder):
    base, every = smol_checkpoints(folder, "every", LINEAR, 4)
    _, few = smol_checkpoints(folder, "few", ["q_proj", "v_proj"], 4)
    with ours(folder, base) as server:
        first = server.swap(every[0])
        written = -sum(process.io_counters().write_chars for process in server.processes)
        swapped = {"every linear layer": medians(map(server.swap, every[1:]))}
        written += sum(process.io_counters().write_chars for process in server.processes)
        server.swap(few[0])
        swapped["q and v"] = medians(map(server.swap, few[1:]))
    began, merge = time.monotonic(), ["run", "--base", base, "--adapter", every[1], "--"]
    with running(folder, lambda port: beside_vllm(*merge, *plain_vllm("{model}", port))) as server:
        restarted = time.monotonic() - began, server.cpu_seconds()
    print(f"SmolLM2-135M, to the first token. Merging and restarting: {shown(restarted)}")
    for name, times in (swapped | {"every linear layer, the server's first swap": first}).items():
        print(f"  swap, {name}: {shown(times)}, {restarted[0] / times[0]:.0f}× ({restarted[1] / times[1]:.0f}×) faster")
    print(f"  bytes that a swap writes to any file, pipe or log: {written // 3}")


def extra_memory(process, work):
    """The peak of the resident memory during the work, above what it was before. In MB."""
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    before = process.memory_info().rss
    work()
    return (int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 - before) / 1e6


def large(folder):
    import torch
    from safetensors.torch import load_file, save_file

    config, shapes = models.describe("1.6gb")
    models.write_base(folder / "base", config, models.stored_tensors(shapes, nf4=False))
    few = {name: shape for name, shape in shapes.items() if "q_proj" in name or "v_proj" in name}
    for number in range(4):
        models.write_adapter(folder / f"every-{number}", config, shapes)
        models.write_adapter(folder / f"few-{number}", config, few)
    models.write_adapter(folder / "norm", config, shapes)
    weights = load_file(folder / "norm" / "adapter_model.safetensors")
    weights["base_model.model.model.norm.weight"] = torch.ones(config["hidden_size"])
    save_file(weights, folder / "norm" / "adapter_model.safetensors")
    edit_json(folder / "norm" / "adapter_config.json", modules_to_save=["model.norm"])
    largest = max(2 * math.prod(shape) for shape in shapes.values()) / 1e6
    with ours(folder, folder / "base") as server:
        [worker] = [process for process in server.processes if "Worker" in process.name()] or [
            process for process in server.processes if "Engine" in process.name()
        ]
        print(f"The 1.6 GB model, whose largest tensor has {largest:.0f} MB. To the first token:")
        for name, label in (("few", "q and v"), ("every", "every linear layer")):
            memory = extra_memory(worker, partial(server.swap, folder / f"{name}-0"))
            times = medians(server.swap(folder / f"{name}-{number}") for number in (1, 2, 3))
            print(f"  swap, {label}: {shown(times)}, and {memory:.0f} MB more in the worker")
        memory = extra_memory(worker, partial(server.swap, folder / "norm"))
        print(f"  a swap that reloads every tensor: {memory:.0f} MB more in the worker")


# Runs in vLLM's environment, with vLLM in the same process, and prints the seconds of each of three reloads.
PLAIN_RELOAD = """
import json, sys, time
from safetensors.torch import load_file
from vllm import LLM
base, options = sys.argv[1], json.loads(sys.argv[2])
llm = LLM(base, **options)
stored = load_file(f"{base}/model-00001-of-00001.safetensors")
tensors = {name: tensor.clone() for name, tensor in stored.items() if ".layers." in name}
for _ in range(3):
    began = time.monotonic()
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(tensors.items())})
    print("seconds", time.monotonic() - began)
"""


def in_memory_merge_seconds(operation):
    """Compute every changed tensor into memory, on all cores, and keep them all."""
    changed = [tensor for tensor in operation.ready_plan().tensors.values() if tensor.changes]

    def merge(tensor, _):
        memory = new_buffer(tensor.size)
        operation.kernel.write(tensor, MemorySink(memory), in_pool=True)
        return memory

    began = time.monotonic()
    in_parallel(merge, changed, None, Progress())
    return time.monotonic() - began


def pause(folder):
    """The wait between two evaluations of a sweep, against its floor: one merge in memory, and vLLM's own reload."""
    config, shapes = models.describe("1.6gb")
    models.write_base(folder / "base", config, models.stored_tensors(shapes, nf4=False))
    adapters = [folder / f"checkpoint-{number}" for number in range(9)]
    for adapter in adapters:
        models.write_adapter(adapter, config, shapes)
    os.environ["MATERIALIZE_CACHE"] = str(folder / "cache")  # the server's, as in a sweep
    command = [vllm_bin() / "python", "-c", PLAIN_RELOAD, folder / "base", json.dumps(SMALL)]
    output = subprocess.check_output(command, env=vllm_environ(), text=True, stderr=subprocess.DEVNULL)
    reload = median(map(float, re.findall(r"^seconds (.*)", output, re.MULTILINE)))

    def swap_seconds(adapter):
        return server.timed(lambda: server.client.swap({"adapter": str(adapter)}))

    merges, pauses = [], []
    with ours(folder, folder / "base") as server:
        swap_seconds(adapters[0])
        for adapter in adapters[1:6]:
            operation = open_for_serving({"base": folder / "base", "adapter": adapter}, Progress())
            check_before_start(operation, ServingFacts())  # a sweep does this during the evaluation before
            merges.append(in_memory_merge_seconds(operation))
            pauses.append(swap_seconds(adapter))
        unchecked = medians(map(swap_seconds, adapters[6:]))
    merge, paused = median(merges), medians(pauses)
    print("The 1.6 GB model, with a LoRA on every linear layer:")
    print(f"  one merge in memory: {merge:.2f} s. vLLM's own reload of those layers from memory: {reload:.2f} s")
    print(f"  the pause in a sweep: {shown(paused)}, {paused[0] / (merge + reload):.2f}× their sum (at most 1.5×)")
    print(f"  a swap that nothing has checked before: {shown(unchecked)}")


def speed(folder):
    base, [adapter] = smol_checkpoints(folder, "speed", LINEAR, 1)
    lora = ["--enable-lora", f"--lora-modules=tuned={adapter}"]
    with (
        ours(folder, base, "--adapter", adapter) as merged,
        running(folder, lambda port: [*plain_vllm(base, port), *lora]) as unmerged,
    ):
        rounds = [
            (
                merged.timed(partial(merged.generate, 4, 32)),
                unmerged.timed(partial(unmerged.generate, 4, 32, model="tuned")),
            )
            for _ in range(4)
        ]
    first, second = (medians(times) for times in zip(*rounds[1:], strict=True))
    print(f"SmolLM2-135M, 4 × 32 tokens. Merged: {shown(first)}. With --enable-lora: {shown(second)}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("restart", "large", "pause", "speed"):
        with tempfile.TemporaryDirectory() as scratch:
            {"restart": restart, "large": large, "pause": pause, "speed": speed}[name](Path(scratch))
        print(f"  (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)", flush=True)
