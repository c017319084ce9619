"""Loading the next checkpoint into a running vLLM, with no disk write and no restart."""

import dataclasses
import pkgutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ..architecture.introspect import building, model_class
from ..checkpoints.base import CONFIG
from ..checkpoints.location import pinned
from ..checkpoints.overlay import side_object
from ..checkpoints.side_files import is_tokenizer_file
from ..errors import EnvironmentFailure, MaterializeError, library_errors, os_errors
from ..execute import open_merge
from ..kernels.kernel import rounding_facts
from ..manifest import check_delta_kept, merge_manifest
from ..merged_model import Merge, MergedModel
from ..options.recipe import Adapters, PathLike, make_recipe, option_name
from ..progress import Progress, in_parallel
from ..storage.digests import LocalFile
from ..storage.sink import DiscardSink

WORKER_EXTENSION = "peft_materialize.vllm.WorkerExtension"
_RESTART = "merge it with materialize, and start vLLM on that folder"
_SHAPE_FIELDS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "num_experts", "num_local_experts", "moe_intermediate_size",
    "tie_word_embeddings",
)  # fmt: skip


class WorkerExtension:
    """Pass `worker_extension_cls=WORKER_EXTENSION` to `vllm.LLM`. Tensors cannot be sent, so each worker merges."""

    def materialize_swap(self, options: dict[str, Any]) -> None:
        model = MergedModel(open_merge(make_recipe(options), Progress()))
        # Every tensor is sent, and each in memory of its own: vLLM holds on to the parts of a fused layer, and a
        # layer that is left out keeps the last checkpoint's weights.
        self.reload_weights(weights_iterator=iter(model.items()))  # type: ignore[attr-defined]


def swap(llm: Any, base: PathLike, adapter: Adapters, **options: Any) -> None:
    """Make `llm`, a `vllm.LLM`, serve `base` with `adapter` merged. Keywords mirror the merge flags.

    A refusal comes before the served model is touched.
    """
    served = llm.llm_engine.vllm_config
    options = {"dtype": str(served.model_config.dtype)} | options
    recipe = make_recipe(options | {"base": base, "adapter": adapter})
    if recipe.output or recipe.push_to or recipe.verify or recipe.dry_run:
        raise MaterializeError("swap writes nothing, so output, push_to, verify and dry_run do not apply", "drop them")
    has_extension = _has_extension(served)
    if not has_extension and not _runs_in_this_process(llm, served):
        raise MaterializeError(
            "this vLLM has worker processes, and they lack the extension that swap needs",
            f'start it with LLM(..., worker_extension_cls="{WORKER_EXTENSION}")',
        )
    if llm.llm_engine.has_unfinished_requests():
        raise MaterializeError("vLLM has unfinished requests, which would mix two models", "let them finish first")
    merge = open_merge(recipe, Progress())
    with os_errors():
        _refuse_other_model(merge, served.model_config)
        _refuse_other_tokenizer(merge, served.model_config)
        _rehearse(merge)
    try:
        if has_extension:
            llm.collective_rpc("materialize_swap", args=(_for_workers(merge, options),))
        else:
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(MergedModel(merge).items())})
    except Exception as error:
        raise EnvironmentFailure(
            f"the swap failed midway, and vLLM holds no usable model: {error}", "swap again, or restart vLLM"
        ) from error
    if llm.reset_prefix_cache() is False:
        raise EnvironmentFailure("vLLM kept its prefix cache, which belongs to the old weights", "restart vLLM")


def _has_extension(served: Any) -> bool:
    name = served.parallel_config.worker_extension_cls
    return bool(name) and hasattr(pkgutil.resolve_name(name), "materialize_swap")


def _runs_in_this_process(llm: Any, served: Any) -> bool:
    in_process = type(llm.llm_engine.engine_core).__name__ == "InprocClient"
    return in_process and served.parallel_config.distributed_executor_backend == "uni"


def _for_workers(merge: Merge, options: dict[str, Any]) -> dict[str, Any]:
    """Plain values, and inputs named so that another process finds the very same ones."""
    given = set(map(option_name, options))
    values = {name: value for name, value in dataclasses.asdict(merge.recipe).items() if name in given}
    adapters = [pinned(adapter.label, adapter.commit) for adapter in merge.inputs.adapters]
    return values | {"base": pinned(merge.inputs.base.label, merge.inputs.base.location.commit), "adapter": adapters}


def _refuse_other_model(merge: Merge, served: Any) -> None:
    label = merge.inputs.adapters[0].label
    if served.quantization:
        raise MaterializeError(f"vLLM serves a model quantized with {served.quantization}", _RESTART)
    config = side_object(merge.plan.side_files, CONFIG)
    with building(), library_errors("cannot read the base's config", _RESTART):
        remote_code = merge.inputs.base.remote_code(merge.recipe.trust_remote_code)
        if not (found := model_class(config, None, remote_code)):
            raise MaterializeError("transformers does not know the base's model type", "pass trust_remote_code=True")
    ours = found[1]
    for mine, theirs in ((ours, served.hf_config), (ours.get_text_config(), served.hf_text_config)):
        for name in _SHAPE_FIELDS:
            new, old = getattr(mine, name, None), getattr(theirs, name, None)
            if None not in (new, old) and new != old:
                what = "the tying of the embeddings" if name == "tie_word_embeddings" else "a shape"
                raise MaterializeError(f"{label} changes {what}: {name} is {old} in vLLM and would be {new}", _RESTART)
    if config.get("architectures") != merge.inputs.base.config.get("architectures"):
        raise MaterializeError(f"{label} changes a shape: it has a head of its own", _RESTART)


def _refuse_other_tokenizer(merge: Merge, served: Any) -> None:
    """Compared by meaning, since a trainer saves an unchanged tokenizer in other bytes."""
    files = {name: file for name, file in merge.plan.side_files.items() if is_tokenizer_file(name) or name == CONFIG}
    if len(files) == 1 or served.skip_tokenizer_init:
        return
    trust = {"trust_remote_code": merge.recipe.trust_remote_code}
    with tempfile.TemporaryDirectory() as folder, library_errors("cannot compare the tokenizers", _RESTART):
        for name, file in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            if isinstance(file, bytes):
                Path(folder, name).write_bytes(file)
            elif isinstance(file, LocalFile):
                Path(folder, name).symlink_to(file.path)
        new = AutoTokenizer.from_pretrained(folder, **trust)
        old = AutoTokenizer.from_pretrained(served.tokenizer, revision=served.tokenizer_revision, **trust)
    traits = {
        "vocabulary": lambda tokenizer: tokenizer.get_vocab(),
        "chat template": lambda tokenizer: tokenizer.chat_template,
        "special tokens": lambda tokenizer: (tokenizer.bos_token, tokenizer.eos_token),
        "splitting": lambda tokenizer: tokenizer(" Two  words,\n12345 Élan's").input_ids,
    }
    if changed := [name for name, trait in traits.items() if trait(new) != trait(old)]:
        raise MaterializeError(f"{merge.inputs.adapters[0].label} changes the tokenizer: its {changed[0]}", _RESTART)


def _rehearse(merge: Merge) -> None:
    """Compute every changed tensor once. An error in the middle of a reload would leave vLLM unusable."""
    tensors = [tensor for tensor in merge.prepared().tensors.values() if not tensor.is_copy]
    measures = in_parallel(
        lambda tensor, _: merge.arithmetic.write(tensor, DiscardSink(), in_pool=True),
        tensors,
        merge.recipe.workers,
        merge.progress,
    )
    by_name = {tensor.name: measure for tensor, measure in zip(tensors, measures, strict=True) if measure}
    facts = merge_manifest(merge.inputs, merge.plan, {}, rounding_facts(by_name))
    check_delta_kept(facts, merge.recipe.min_delta_kept)
    merge.warn(facts)
