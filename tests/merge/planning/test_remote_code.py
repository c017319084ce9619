"""Models that transformers does not know, with their own code and without."""

import pytest
import torch
import transformers as tf
from support.cases import ENGINES, EXACT, edit_json, lora, read_json, weights
from support.tiny_models import logits

from peft_materialize import materialize

CLASSES = """import transformers as tf
class Config(tf.LlamaConfig):
    model_type = "homemade"
class Model(tf.LlamaForCausalLM):
    config_class = Config
class Classifier(tf.LlamaForSequenceClassification):
    config_class = Config
    def __init__(self, config):
        super().__init__(tf.LlamaConfig(**{k: v for k, v in config.to_dict().items() if k != "model_type"}))
        self.config = config
"""


@pytest.fixture(autouse=True)
def modules(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))


def test_remote_code_runs_only_on_request_and_is_copied_either_way(trained):
    ran = trained.root / "ran"
    (trained.base / "homemade.py").write_text(f"import pathlib\npathlib.Path({str(ran)!r}).touch()\n{CLASSES}")
    auto_map = {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.Model"}
    edit_json(trained.base / "config.json", model_type="homemade", architectures=["Model"], auto_map=auto_map)
    trained.refused("--trust-remote-code", engine="transformers")
    streamed = weights(trained.merge().path)
    assert not ran.exists() and (trained.output / "homemade.py").exists()
    trusted = materialize(
        trained.base, trained.adapter, trained.root / "trusted", engine="transformers", trust_remote_code=True
    )
    assert ran.exists()
    torch.testing.assert_close(weights(trusted.path), streamed, rtol=0, atol=0)


@pytest.mark.parametrize("task", ["SEQ_CLS", None])
def test_a_classifier_from_the_bases_own_code(case, task):
    one, auto = case(), tf.AutoModelForSequenceClassification
    one.train(lora(task_type=task, modules_to_save=["score"]), auto.from_pretrained(one.base, dtype=torch.float32))
    edit_json(one.adapter_config, auto_mapping=None if task else {"base_model_class": "Classifier"})
    (one.base / "own.py").write_text(CLASSES)
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model", auto.__name__: "own.Classifier"}
    edit_json(one.base / "config.json", model_type="homemade", architectures=["Model"], auto_map=auto_map)
    for engine in ENGINES:
        options = dict(engine=engine, dtype="float32", trust_remote_code=True, verify=True)
        output = materialize(one.base, one.adapter, one.root / engine, **options).path
        assert read_json(output / "config.json")["architectures"] == ["Classifier"]
        edit_json(output / "config.json", model_type="llama", auto_map={})
        assert (logits(auto.from_pretrained(output)) - one.live).norm() < EXACT * (one.plain - one.live).norm()


@pytest.mark.parametrize("auto_map", [{"AutoConfig": "own.Config"}, {"AutoTokenizer": ["own.Tokenizer", None]}])
def test_own_code_that_holds_no_model(trained, auto_map):
    edit_json(trained.base / "config.json", auto_map=auto_map)
    trained.check(trust_remote_code=True)


@pytest.mark.parametrize("flag", [True, False])
def test_a_square_layer_that_may_be_transposed_is_not_guessed(case, flag):
    one = case("gpt2").train(lora(target_modules=["attn.c_proj"]))
    edit_json(one.base / "config.json", model_type="homemade")
    edit_json(one.adapter_config, fan_in_fan_out=flag)
    (one.base / "own.py").write_text("" if flag else "from transformers.pytorch_utils import Conv1D")
    one.refused("c_proj.weight, which is square", "transformers does not know")


@pytest.mark.parametrize("size", [{"n_vocab": 96}, {"llm_config": {"vocab_size": 96}}, {"vocab_size": 90}, {}])
def test_a_tied_embedding_is_not_guessed_however_its_size_is_stated(case, size):
    one = case("llama_tied").train(lora(target_modules=["embed_tokens"]))
    edit_json(one.base / "config.json", **{"model_type": "homemade", "vocab_size": None} | size)
    one.refused("looks tied", "transformers does not know")
