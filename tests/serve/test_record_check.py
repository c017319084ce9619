"""A sweep's check of a server against the trainer's record. Here transformers computes the server's answers."""

import pytest
import torch
from support.cases import snapshot
from support.trainers import load, plain_trainer

from peft_materialize import MaterializeError, materialize
from peft_materialize.common.files import memory as machine
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.common.progress import Progress
from peft_materialize.merge.checks import memory
from peft_materialize.merge.checks.trainer_record import in_precision
from peft_materialize.merge.inputs.base import open_base
from peft_materialize.serve import noise, verification
from peft_materialize.serve.merges import open_for_serving
from peft_materialize.serve.verification import RecordCheck
from peft_materialize.trainer import RecordCallback

FP8 = dict(quantize="fp8", accept="change-lost")


class Answering:
    """Gives a model's log-probabilities in the form of vLLM's API."""

    url = "the server"

    def __init__(self, model):
        self.model = model

    def models(self):
        return [{"id": "model"}]

    @torch.no_grad()
    def call(self, path, body):
        top = self.model(torch.tensor([body["prompt"]])).logits[0, :-1].float().log_softmax(-1).topk(20)
        rows = [
            {token: {"logprob": value} for token, value in zip(tokens, values, strict=True)}
            for tokens, values in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]
        return {"choices": [{"prompt_logprobs": [None, *rows]}]}, {}


@pytest.fixture
def faint(case):
    """A run whose change is smaller than the noise of bf16."""
    one = case(hidden_size=64)
    trainer = plain_trainer(one.base, one.root / "run", [RecordCallback()], learning_rate=1e-5)
    trainer.processing_class = trainer.callback_handler.processing_class = None
    trainer.train()
    one.adapter = one.root / "run/checkpoint-3"
    return one


@pytest.fixture
def measurements(monkeypatch):
    measured = []

    def measure(*arguments):
        measured.append(noise.measure_noise(*arguments))
        return measured[-1]

    monkeypatch.setattr(verification, "measure_noise", measure)
    return measured


def merge_of(one, step=3, **options):
    return open_for_serving(dict(base=one.base, adapter=one.root / f"run/checkpoint-{step}", **options), Progress())


def wrong_server(one):
    model = load(one.base)
    model.lm_head.weight.data = 30 * model.lm_head.weight.data.flip(0)
    return Answering(model)


@pytest.mark.parametrize("by_layer", [False, True])
def test_the_noise_is_measured_once_and_no_model_is_written(faint, measurements, cache, monkeypatch, by_layer):
    if by_layer:
        monkeypatch.setattr(memory, "_BY_LAYER_FROM", 0)
        monkeypatch.setattr(noise, "load_model", lambda *_, **__: pytest.fail("the whole model was loaded"))
    server, check = Answering(load(faint.base, dtype="bfloat16")), RecordCheck()
    for step in (1, 2, 3):
        assert check.findings(server, merge_of(faint, step), is_quantized=False) == []
    [found] = check.findings(wrong_server(faint), merge_of(faint), is_quantized=False)
    assert found.code == "server-differs"
    assert len(measurements) == 1
    assert not [name for name in snapshot(cache) if "safetensors" in name or name.startswith("merges")]


def test_a_wrong_server_is_refused_though_the_model_does_not_fit(faint, monkeypatch):
    monkeypatch.setattr(machine, "_limits", lambda: [machine._Limit(1000, 1000)])
    servers = [wrong_server(faint), Answering(load(faint.base, dtype="bfloat16"))]
    findings = [RecordCheck().findings(server, merge_of(faint), is_quantized=False) for server in servers]
    assert [found.code for [found] in findings] == ["server-differs", "server-check-inconclusive"]


def test_the_error_of_our_own_fp8_is_no_alarm(faint):
    written = open_base(LocalFolder(materialize(faint.base, faint.adapter, **FP8).path))
    model = load(faint.base)
    model.load_state_dict({name: source.load() for name, source in written.tensors.items()})
    merge, check = merge_of(faint, **FP8), RecordCheck()
    assert check.findings(Answering(in_precision(model, "fp8")), merge, is_quantized=True) == []
    assert [found.code for found in check.findings(wrong_server(faint), merge, is_quantized=True)] == ["server-differs"]


def test_a_failed_check_of_fp8_does_not_ask_for_the_record_that_it_has(faint):
    with pytest.raises(MaterializeError, match="trainer's record") as caught:
        faint.merge(verify=True, **FP8)
    assert "RecordCallback" not in str(caught.value)
