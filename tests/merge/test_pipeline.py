"""What must hold for every operation and target, since they share one flow."""

import dataclasses
import sys
import types
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch
import transformers as tf
from support.cases import ENGINES, lora, weights

from peft_materialize import MaterializeError, materialize, merged, verify
from peft_materialize.common.options.recipe import OPTIONS, make_recipe
from peft_materialize.formats.architecture import introspect
from peft_materialize.formats.tensors.sources import Source
from peft_materialize.merge.compute.kernels.tiles import TorchWriter

TARGETS = {
    "folder": lambda one, **options: one.merge(**options),
    "cache": lambda one, **options: materialize(one.base, one.adapter, **options),
    "saved folder": lambda one, **options: merged(one.base, one.adapter, **options).save(one.output),
    "saved file": lambda one, **options: merged(one.base, one.adapter, **options).save(
        one.root / "one.safetensors", overwrite=True
    ),
}


@pytest.mark.parametrize("target", TARGETS)
def test_the_gate_stands_before_every_target_and_before_a_hit(trained, caplog, target):
    faint = dict(scale=1e-4, rounding="nearest")
    for _ in ("new", "already there"):
        with pytest.raises(MaterializeError, match="--min-delta-kept"):
            TARGETS[target](trained, min_delta_kept=0.5, **faint)
        with pytest.raises(MaterializeError, match="--accept rounding-loss"):
            TARGETS[target](trained, strict=True, **faint)
        caplog.clear()
        TARGETS[target](trained, strict=True, accept="rounding-loss", **faint)
        assert "[rounding-loss]" in caplog.text


def test_none_means_left_out():
    assert make_recipe(dict.fromkeys(OPTIONS) | {"adapter": "a"}) == make_recipe({"adapter": "a"})


def parts_of(value):
    yield value
    if isinstance(value, Mapping):
        children = value.values()
    elif isinstance(value, msgspec.Struct):
        children = msgspec.structs.astuple(value)
    elif dataclasses.is_dataclass(value) or isinstance(value, Source):
        children = [child for name, child in vars(value).items() if name != "_alive"]
    else:
        children = value if isinstance(value, tuple | list) else ()
    for child in children:
        yield from parts_of(child)


def test_a_plan_is_plain_data_that_cannot_be_changed(case):
    one = case("qwen3_moe").train(lora(target_modules=["q_proj", "lm_head"], target_parameters=["experts.down_proj"]))
    plan = merged(one.base, one.adapter)._merge.plan
    parts = list(parts_of(plan))
    assert sum(type(part).__name__ == "LowRank" for part in parts) == 9
    assert not [part for part in parts if isinstance(part, types.FunctionType | types.MethodType | torch.Tensor)]
    assert all(part.__dataclass_params__.frozen for part in parts if dataclasses.is_dataclass(part))
    assert all(part.__struct_config__.frozen for part in parts if isinstance(part, msgspec.Struct))
    with pytest.raises(TypeError):
        plan.tensors["another"] = None


@pytest.fixture
def reduced_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("engine", ENGINES)
def test_the_result_is_exact_when_the_caller_has_tf32_on(case, engine, request):
    one = case(hidden_size=512).train(lora(r=16, lora_alpha=24))
    expected = weights(one.merge(engine=engine, dtype="float32").path)
    request.getfixturevalue("reduced_precision")
    result = materialize(one.base, one.adapter, engine=engine, dtype="float32")
    torch.testing.assert_close(weights(result.path), expected, rtol=0, atol=0)


def test_another_thread_finds_the_process_as_it_left_it(trained, monkeypatch, capsys, reduced_precision):
    def look():
        print("from the other thread")
        with pytest.raises(UserWarning):
            warnings.warn("mine", stacklevel=1)
        settings = torch.backends.cuda.matmul.fp32_precision, torch.get_num_threads(), torch.get_default_dtype()
        return *settings, sys.stdout, tf.logging.get_verbosity(), tf.logging.is_progress_bar_enabled()

    def in_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(look).result()

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (seen.append(in_new_thread()), original(*args))[1])

    seen, threads = [], torch.get_num_threads()
    watch(introspect, "_ties"), watch(TorchWriter, "write"), watch(tf.LlamaForCausalLM, "post_init")
    torch.set_num_threads(3)
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            before, random_state = in_new_thread(), torch.get_rng_state()
            verify(trained.merge(engine="transformers").path, logits=True)
    finally:
        torch.set_num_threads(threads)
    assert len(seen) > 6 and set(seen) == {before} and torch.get_rng_state().equal(random_state)
    assert capsys.readouterr().out.count("from the other thread") == len(seen) + 1
