"""The functions that the package exports."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .common.errors import MaterializeError, os_errors
from .common.findings import Policy
from .common.options.declaration import declared, parse_options
from .common.options.parsers import Several, parse_path
from .common.options.recipe import Adapters, PathLike, WhatToCheck, make_recipe
from .common.progress import Progress
from .merge.checks.verification import Verification
from .merge.checks.verify import verify_folder
from .merge.merged_model import MergedModel
from .merge.pipeline import Result, open_merge, run_recipe

if TYPE_CHECKING:  # they import numpy, which a merge that is already there does not need
    from .evaluate.attempts.evaluators.function import Function
    from .evaluate.decide.compare import WhatToCompare
    from .evaluate.decide.comparison import Comparison
    from .evaluate.results.directions import Directions
    from .evaluate.ship.flow import Shipped
    from .evaluate.sweep_result import SweepResult

    Evaluator = Function | Sequence[PathLike]

Names = str | Sequence[str]


def materialize(
    base: PathLike | None,
    adapter: Adapters | None = None,
    output: PathLike | None = None,
    scale: float | Sequence[float] = 1.0,
    *,
    dry_run: bool = False,
    push_to: str | None = None,
    public: bool = False,
    **options: Any,
) -> Result:
    """Merge `adapter` into `base`, in the folder `output` or else in the cache. `model=` takes the adapter's place.

    Keywords are the flags of the same names, and None means left out. Warnings go to the
    `peft_materialize` logger. Every refusal is a `MaterializeError`.
    """
    named = {"base": base, "adapter": adapter, "output": output, "scale": scale}
    return run_recipe(
        make_recipe(named | {"dry_run": dry_run, "push_to": push_to, "public": public, **options}), Progress()
    )


def merged(
    base: PathLike | None, adapter: Adapters | None = None, scale: float | Sequence[float] = 1.0, **options: Any
) -> MergedModel:
    """The merged model, as a lazy mapping of names to tensors. No model file is written."""
    recipe = make_recipe({"base": base, "adapter": adapter, "scale": scale, **options})
    if recipe.output or recipe.output_url or recipe.push_to or recipe.dry_run:
        raise MaterializeError(
            "merged() writes nothing, so output, push_to and dry_run do not apply", "call save() on its result"
        )
    with os_errors():
        return MergedModel(open_merge(recipe, Progress()))


def verify(
    path: PathLike,
    *,
    logits: bool = False,
    url: str | None = None,
    base: PathLike | None = None,
    adapter: Adapters | None = None,
    prompts: PathLike | None = None,
    tolerance: float | None = None,
    strict: bool = False,
    accept: str | Sequence[str] | None = None,
    trust_remote_code: bool = False,
    workers: int | None = None,
    token: str | bool | None = None,
) -> Verification:
    """Re-hash a merged folder and, with `logits`, compare it with the live PEFT model. Raises if it differs.

    With `url`, the vLLM server there is compared with that model too.
    """
    options = {"base": base, "adapter": adapter, "prompts": prompts, "tolerance": tolerance, "workers": workers}
    with os_errors():
        folder = parse_path(path, "the path")
        access = {"strict": strict or None, "accept": accept, "trust_remote_code": trust_remote_code, "token": token}
        if url is not None:
            from .serve.verification import verify_server

            return verify_server(folder, url, logits, options | access, Progress())
        return verify_folder(folder, logits, options | access, Progress())


def sweep(
    base: PathLike | None,
    checkpoints: PathLike | Sequence[PathLike],
    results: PathLike,
    evaluate: "Evaluator | Mapping[str, Evaluator] | None" = None,
    *,
    target: Names | None = None,
    guard: Names | None = None,
    include_base: bool = False,
    steps: int | str | range | Sequence[int] | None = None,
    race: bool | float | str | None = None,
    watch: bool = False,
    serve: bool = False,
    vllm_args: str | Sequence[str] | None = None,
    jobs: int | None = None,
    timeout: float | str | None = None,
    **flags: Any,
) -> "SweepResult":
    """Evaluate each checkpoint of a run, and compare them.

    If a row fails, the rest are still evaluated, and the `MaterializeError` that follows has their comparison as its
    `result`.

    Args:
        base: The base model. None takes the one that the checkpoints name.
        checkpoints: A run's folder, a glob of its checkpoints, or several of those.
        results: The folder that gets each row's files and the table. A second call does only what is not done.
        evaluate: A command as a list, or a function of one `EvaluationJob` that returns a dict of metrics, a list of
            samples, or None if it wrote files. A dict of these names several evaluations.
        target: The metric to pick by. Several stand for their mean.
        guard: Metrics on which the pick may not fall behind the base, each as `"NAME"` or `"NAME=MARGIN"`.
        include_base: Evaluate the base too. `guard` and `race` imply it.
        steps: Only these steps, such as `[100, 200]` or `"500-900"`.
        race: True or a share of the items to find the best on, or `"auto"` to race only if that saves time.
        watch: Follow a run that is still training.
        serve: Start one vLLM with `vllm_args`, and swap each checkpoint into it.
        jobs: The number of evaluations at once.
        timeout: For each evaluation, in seconds or as in `"2h"`.
        **flags: Any other flag of `materialize sweep`, with underscores.
    """
    from .evaluate.settings import make_sweep
    from .evaluate.sweep import run_sweep

    named = {
        "base": base,
        "checkpoints": checkpoints,
        "results": results,
        "target": target,
        "guard": guard,
        "include_base": include_base,
        "steps": steps,
        "race": race,
        "watch": watch,
        "serve": serve,
        "vllm_args": vllm_args,
        "jobs": jobs,
        "timeout": timeout,
    }
    with os_errors():
        settings = make_sweep(named | flags, evaluate)
    result = run_sweep(settings, Progress())
    result.check(settings.recipe.policy)
    return result


def _comparing(folders: Any, flags: Mapping[str, Any]) -> tuple[list[Path], "Directions", "WhatToCompare", Policy]:
    from .evaluate.decide.compare import WhatToCompare
    from .evaluate.results.directions import Directions

    of_gate = {name: declared(WhatToCheck)[name] for name in ("strict", "accept")}
    groups = [declared(Directions), declared(WhatToCompare), of_gate]
    parsed = parse_options(groups[0] | groups[1] | groups[2], flags)
    directions, wanted, policy = ({name: parsed[name] for name in group if name in parsed} for group in groups)
    paths = list(Several(parse_path)(folders, "results"))
    if not paths:
        raise MaterializeError("no results folder was given", "pass a sweep's results")
    return paths, Directions(**directions), WhatToCompare(**wanted), Policy(**policy)


def compare(
    results: PathLike | Sequence[PathLike],
    *,
    pick: bool = False,
    target: Names | None = None,
    guard: Names | None = None,
    metric: Names | None = None,
    lower_is_better: Names | None = None,
    higher_is_better: Names | None = None,
    **flags: Any,
) -> "Comparison":
    """Judge the rows of one or more results folders.

    Args:
        pick: Raise unless there is a checkpoint to ship.
        target: The metric to pick by. By default it is the one that the sweep was given, as are the guards.
        guard: Metrics on which the pick may not fall behind the base, each as `"NAME"` or `"NAME=MARGIN"`.
        metric: Judge only these metrics.
        lower_is_better, higher_is_better: Metrics whose names do not tell their direction.
        **flags: `strict` and `accept`, as for a merge.
    """
    from .evaluate.decide.compare import compare_folders

    goals = {"target": target, "guard": guard, "metric": metric}
    stated = {"lower_is_better": lower_is_better, "higher_is_better": higher_is_better}
    folders, directions, wanted, policy = _comparing(results, goals | stated | flags)
    comparison = compare_folders(folders, directions, wanted, policy, pick)
    Progress().report(comparison.findings)
    comparison.require_scores(policy)
    comparison.enforce(policy)
    if pick:
        comparison.shippable()
    return comparison


def report(
    results: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    target: Names | None = None,
    guard: Names | None = None,
    metric: Names | None = None,
    lower_is_better: Names | None = None,
    higher_is_better: Names | None = None,
    **flags: Any,
) -> Path:
    """Write the HTML page of a merge, or of sweeps' results. It takes the keywords of `compare`."""
    from .evaluate.reports.pages import write_report

    goals = {"target": target, "guard": guard, "metric": metric}
    stated = {"lower_is_better": lower_is_better, "higher_is_better": higher_is_better}
    folders, directions, wanted, policy = _comparing(results, goals | stated | flags)
    with os_errors():
        page = parse_path(output, "output")
        policy.enforce(write_report(folders, page, directions, wanted, policy))
    return page


def ship(
    results: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    push_to: str | None = None,
    checkpoint: str | None = None,
    quantize: str | None = None,
    convert: str | Sequence[PathLike] | None = None,
    evaluate: "Evaluator | Mapping[str, Evaluator] | None" = None,
    **flags: Any,
) -> "Shipped":
    """Merge the pick of these results as it was scored, and publish it with a model card and evaluation.json.

    `quantize="fp8"` or a `convert` command ships a smaller model, once the sweep's own `evaluate` has scored it.
    Other keywords are the flags of the same names. It raises wherever `compare(pick=True)` would.
    """
    from .evaluate.ship.flow import run_ship
    from .evaluate.ship.settings import make_shipment

    named = {"output": output, "push_to": push_to, "checkpoint": checkpoint, "quantize": quantize, "convert": convert}
    with os_errors():
        return run_ship(make_shipment(results, named | flags, evaluate), Progress())
