"""What would fail for every checkpoint is refused once, before any of them."""

import math
import os
import re
import tempfile

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_root
from peft_materialize.merge.cache.entries import budget
from peft_materialize.merge.checks.prompts import read_prompts
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.serve.vllm.launcher.installation import check_vllm
from peft_materialize.serve.vllm.launcher.server import Launch

from .attempts.evaluators.command import check_command
from .attempts.models.request_cache import refuse_shared_cache
from .results.outcome import BASE
from .results.table import refuse_foreign_table
from .runs.checkpoints import local_folders
from .scheduling.executors.local_executor import gpu_slots, visible_gpus
from .settings import Sweep


def check_flags(sweep: Sweep) -> None:
    """Raise if the flags, the command or this machine would make every row fail."""
    commands = [evaluation.command for evaluation in sweep.to_run if not evaluation.function]
    for command in commands if sweep.to_run or sweep.recipe.dry_run else [()]:
        check_command(command, here=sweep.executor == "local")
        refuse_shared_cache(command)
    _check_combinations(sweep)
    budget()
    read_prompts(sweep.recipe.prompts)
    refuse_foreign_table(sweep.results)
    runs = local_folders(sweep.checkpoints)
    if any(sweep.results == run or run.is_relative_to(sweep.results / BASE) for run in runs):
        raise MaterializeError("--results would write into the checkpoints' own folders", "choose another folder")
    if sweep.serve:
        Launch(sweep.vllm_args)
    if gpus := _gpus_of_a_job(sweep):
        for words in [sweep.vllm_args] if sweep.serve else [] if sweep.url else commands:
            _check_parallel_size(" ".join(words), gpus)
    if sweep.executor == "local":
        Kernel(sweep.recipe.device).check()
        if sweep.serve:
            check_vllm()
        if not sweep.recipe.dry_run and (sweep.recipe.verify or not (sweep.serve or sweep.url)):
            _check_cache()


def _check_cache() -> None:
    """Each checkpoint is merged into the cache, which lies in the home folder unless the user says otherwise."""
    root = cache_root()
    existing = next(folder for folder in (root, *root.parents) if os.path.exists(folder))  # noqa: PTH110
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise MaterializeError(
            f"each checkpoint is merged into the cache {root}, which cannot be written: {error.strerror}",
            "set MATERIALIZE_CACHE to a folder on a disk with room for two models",
        ) from error


def _check_combinations(sweep: Sweep) -> None:
    shares_server = (sweep.jobs or 1) > 1 or sweep.executor == "ray"
    conflicts = [
        (sweep.watch and sweep.last, "--last has no meaning while --watch waits for more", "drop one of them"),
        (sweep.watch and sweep.race, "--race needs all checkpoints at its start", "drop --watch"),
        (sweep.race and not sweep.target, "--race needs a metric to race on", "add --target METRIC"),
        (sweep.redo and sweep.keep_scores, "--redo and --keep-scores contradict each other", "give one of them"),
        (
            set(sweep.depends) & set(sweep.ignore_changes),
            "--depends and --ignore-changes name the same path",
            "give one of them",
        ),
        (sweep.ray_address and sweep.executor == "local", "--ray-address belongs to Ray", "add --executor ray"),
        (sweep.serve and sweep.url, "--serve starts a server, and --url names a running one", "give one of them"),
        (
            sweep.vllm_args and not sweep.serve,
            "--vllm-args are for the server that --serve starts",
            "add --serve, or drop them",
        ),
        (
            sweep.url and shares_server,
            "the server of --url holds one checkpoint at a time",
            "use --serve for --jobs or Ray",
        ),
    ]
    for holds, message, hint in conflicts:
        if holds:
            raise MaterializeError(message, hint)


def _gpus_of_a_job(sweep: Sweep) -> int:
    """0 if that is not known, or if it runs on CPUs."""
    if sweep.executor == "ray":
        return math.ceil(1 if sweep.num_gpus is None else sweep.num_gpus)
    slot = gpu_slots(sweep.jobs or 1, sweep.num_gpus)[0]
    if not slot:
        return len(visible_gpus(ask_torch=False))
    return len(list(filter(None, slot["CUDA_VISIBLE_DEVICES"].split(","))))


def _check_parallel_size(text: str, gpus: int) -> None:
    """In vLLM's flags, or in a harness's arguments for it. With Ray behind it, vLLM can take other nodes' GPUs."""
    patterns = (r"tensor[-_]parallel[-_]size|(?<!\S)-tp", r"pipeline[-_]parallel[-_]size|(?<!\S)-pp")
    sizes = [re.findall(rf"""(?:{pattern})["']?[=:\s]+["']?(\d+)""", text) or ["1"] for pattern in patterns]
    needed = math.prod(int(found[-1]) for found in sizes)
    if needed > gpus and not re.search(r"executor[-_]backend\W+ray", text):
        raise MaterializeError(
            f"vLLM's tensor-parallel size needs {needed} GPUs, and each job gets {gpus}",
            f"pass --num-gpus {needed}, or lower that size",
        )
