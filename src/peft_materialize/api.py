"""The functions that the package exports."""

from collections.abc import Sequence
from typing import Any

from .checks.verification import Verification
from .checks.verify import verify_folder
from .errors import MaterializeError, os_errors
from .execute import Result, open_merge, run_recipe
from .merged_model import MergedModel
from .options.parsers import parse_path
from .options.recipe import Adapters, PathLike, make_recipe
from .progress import Progress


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
            from .serving.verification import verify_server

            return verify_server(folder, url, logits, options | access, Progress())
        return verify_folder(folder, logits, options | access, Progress())
