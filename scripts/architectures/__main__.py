"""Merge a LoRA into every type of model that transformers loads, and compare with the live model.

    python scripts/architectures [--ends] [--text-tower] [--vllm] [TYPE ...]

It builds a tiny fp32 model of each causal, image-text and seq2seq type, with a LoRA on all linear layers and fused
experts. A merge is right if ‖merged − live‖ / ‖base − live‖ over logits is under 0.01, and if each tensor is also what
PEFT's own merge gives, since text does not reach a vision tower. With --ends, a refusal is right where PEFT's own
merge is wrong. It needs no network, and exits 1 unless every type that can be built is right.

With --vllm it runs the families of in_vllm.py in the vLLM of scripts/vllm-env. Each merged folder must match the live
model, and each swap must equal a fresh start or ask for a restart.
"""

import argparse
import gc
import importlib.util
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import warnings
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DEACTIVATE_ASYNC_LOAD="1")
os.environ.update(USE_HUB_KERNELS="0")  # they are code from the Hub

CPU_SECONDS, WALL_SECONDS, EXTRA_MEMORY = 120, 900, 2 << 30


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", help="default: all")
    parser.add_argument("--text-tower", action="store_true", help="adapt only a multimodal type's causal LM")
    parser.add_argument("--ends", action="store_true", help="adapt the input embedding and the head instead")
    parser.add_argument("--vllm", action="store_true", help="serve and swap each merge in vLLM")
    parser.add_argument("--engine", help="passed to materialize")
    parser.add_argument("--log", type=Path, help="append a line for each type, the right ones too")
    parser.add_argument("--keep", type=Path, help="keep the files of types that are not right under this folder")
    return parser.parse_args()


def move_to_vllms_environment():
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
    from support.vllm_env import vllm_bin, vllm_environ

    python = vllm_bin() / "python"
    os.execve(python, [python, Path(__file__).parent, *sys.argv[1:]], vllm_environ())


def in_child(check, name, args, folder):
    """Run `check` under limits. Returns the verdict, the detail and the CPU time."""
    import merging
    import psutil

    record = folder / "verdict.json"

    def note(*verdict):
        record.write_text(json.dumps(verdict))

    note(merging.UNBUILT, "out of time or memory")
    if not (pid := os.fork()):
        try:
            os.environ["MATERIALIZE_CACHE"] = str(folder / "cache")
            for stream in (1, 2):
                os.dup2(os.open(folder / "output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            memory = getattr(psutil.Process().memory_info(), "data", 0) + EXTRA_MEMORY
            resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
            signal.alarm(WALL_SECONDS)
            note(*check(name, args, folder, note))
        except BaseException as error:
            note(merging.UNBUILT, f"the script failed: {merging.where(error)}")
        finally:
            os._exit(0)
    usage = os.wait4(pid, 0)[2]
    return *json.loads(record.read_text()), usage.ru_utime + usage.ru_stime


def choose_survey(args):
    """The survey's module, its types, and the verdict of one that needs no attention. It imports what they all use."""
    import merging
    import transformers as tf

    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    tf.logging.disable_progress_bar()
    known = set().union(*merging.AUTOS.values())
    if args.text_tower:
        known = {name for name in known if "text_config" in tf.CONFIG_MAPPING[name].sub_configs}
    if unknown := set(args.types) - known:
        sys.exit(f"unknown types: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MATERIALIZE_CACHE"] = f"{folder}/cache"
        merging.check("llava" if args.text_tower else "mixtral", args, Path(folder), lambda *verdict: None)
    if not args.vllm:
        return merging, args.types or sorted(known), merging.RIGHT
    import in_vllm

    in_vllm.warm_up()
    return in_vllm, args.types or list(in_vllm.FAMILIES), in_vllm.SWAPS


def main():
    args = parse_arguments()
    if args.vllm and not importlib.util.find_spec("vllm"):
        move_to_vllms_environment()
    survey, names, fine = choose_survey(args)
    gc.freeze()
    verdicts = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail, seconds = in_child(survey.check, name, args, Path(folder))
            if args.keep and verdict != fine:
                shutil.rmtree(args.keep / name, ignore_errors=True)
                shutil.copytree(folder, args.keep / name)
        verdicts.append(verdict)
        if verdict != fine:
            print(f"{name}: {verdict}: {detail}", flush=True)
        if args.log:
            with args.log.open("a") as log:
                print(name, verdict, f"{seconds:.1f}s", detail, sep="\t", file=log)
    line, passed = survey.summary(verdicts)
    print(line, flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    os._exit(main())  # taking vLLM apart would print pages about leaked types
