"""The proof of a reload, against loaders that go wrong in each way that it must see. tests/vllm_serving has vLLM's."""

import pytest
import torch

from peft_materialize.serve.proof import Proof

SENT = {"q": torch.ones(2, 4), "k": torch.full((2, 4), 2.0)}


@torch.library.custom_op("materialize_tests::pack", mutates_args=())
def pack(weight: torch.Tensor) -> torch.Tensor:
    return weight.flip(0)


def fuse(model, sent):
    """As vLLM does: into new memory, and from there into the parameter."""
    fused = torch.empty(4, 4)
    for index, tensor in enumerate(sent.values()):
        fused[2 * index : 2 * index + 2].copy_(tensor)
    model[0].weight.data.copy_(fused.t().contiguous())


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))


def reloaded(model, load, proof=None):
    proof = proof or Proof(model)
    proof.flow.forget_names()
    with proof.flow:
        load(model, dict(proof.flow.sending((name, tensor.clone()) for name, tensor in SENT.items())))
    return proof


def causes(proof):
    return [
        *proof.find_missing(proof.flow.copied_to_meta),
        *proof.find_damage(),
        *proof.find_skipped(proof.flow.sent - proof.arrived),
        *proof.find_stale_copies(SENT),
    ]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tensors_are_followed_through_fusing_and_repacking(model, mode):
    with mode():
        assert reloaded(model, fuse).arrived == {"q", "k"}


def into_a_stand_in(model, sent):
    torch.empty(2, 4, device="meta").copy_(sent["k"])
    model[0].weight.data.copy_(sent["q"].repeat(2, 1))


def half_a_layer(model, sent):
    fuse(model, {"q": sent["q"]})


def half_a_zeroed_layer(model, sent):
    """As vLLM builds a layer from 0.34 on."""
    fused = torch.empty(4, 4).zero_()
    fused[:2].copy_(sent["q"])
    model[0].weight.data.copy_(fused.t().contiguous())


def into_a_new_parameter(model, sent):
    model[0].weight = torch.nn.Parameter(torch.cat(list(sent.values())))


def leaving_a_stand_in(model, sent):
    model[0].weight = torch.nn.Parameter(torch.empty(4, 4, device="meta"))


def under_other_names(model, sent):
    pass


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (into_a_stand_in, "1 tensor did not arrive, such as k"),
        (half_a_layer, "0.weight was filled from memory that nothing had written"),
        (half_a_zeroed_layer, "0.weight was filled from memory that nothing had written"),
        (into_a_new_parameter, "0.weight has moved"),
        (leaving_a_stand_in, "0.weight was left without memory"),
        (under_other_names, "k was ignored, and 0.weight got nothing"),
    ],
)
def test_a_reload_that_did_not_land_is_found(model, load, words):
    assert words in causes(reloaded(model, load))[0]


def for_another_worker(model, sent):
    sent["k"].t().contiguous()
    model[0].weight.data.copy_(sent["q"].repeat(2, 1))


def with_padding(model, sent):
    padded = torch.empty(4, 4)
    padded[:2].copy_(sent["q"] + sent["k"])
    padded[2:].fill_(0)
    model[0].weight.data.copy_(padded)


def with_a_copy_onto_itself(model, sent):
    fused = torch.empty(4, 4)
    fused[:2].copy_(sent["q"])
    fused[:2].copy_(fused[:2])
    fused[2:].copy_(sent["k"])
    model[0].weight.data.copy_(fused)


def test_zeroed_padding_is_no_missing_part(model):
    model[0].weight.data[:, 2:] = 0
    assert list(reloaded(model, half_a_zeroed_layer).find_damage()) == []


def test_a_part_that_is_missing_twice_is_found_twice(model):
    proof = reloaded(model, half_a_zeroed_layer)
    assert list(reloaded(model, half_a_zeroed_layer, proof).find_damage())
    assert not list(reloaded(model, fuse, proof).find_damage())


@pytest.mark.parametrize("load", [fuse, for_another_worker, with_padding, with_a_copy_onto_itself])
def test_a_reload_that_landed_passes(model, load):
    assert causes(reloaded(model, load)) == []


def test_a_kernel_may_keep_the_only_copy(model):
    def load(model, sent):
        torch.empty(2, 4, device="meta").copy_(sent["q"])
        model[0].packed = pack(torch.cat(list(sent.values())))

    model[0].weight = torch.nn.Parameter(torch.empty(0))
    assert causes(reloaded(model, load)) == []


@pytest.mark.parametrize("name", ["_merged_weight", "_wp_fp32"])
def test_a_copy_of_the_old_weights_is_found(model, name):
    setattr(model[0], name, model[0].weight.data.double())
    assert causes(reloaded(model, fuse)) == [f"0.{name} is a copy of the old weights"]


def test_a_view_of_the_weights_is_no_copy(model):
    model[0].flat_weight = model[0].weight.data.view(-1)
    assert causes(reloaded(model, fuse)) == []


def test_garbage_stays_known_until_it_is_overwritten(model):
    proof = reloaded(model, half_a_layer)
    assert list(reloaded(model, under_other_names, proof).find_damage())
    assert not list(reloaded(model, fuse, proof).find_damage())


def test_the_old_tensors_are_put_back(model):
    proof = reloaded(model, leaving_a_stand_in)
    proof.before.put_back()
    assert not list(proof.find_damage())
