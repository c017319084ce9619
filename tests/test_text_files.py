"""Every text file that users write gives the same result, however their editor saves it."""

import codecs
import json

import pytest
import transformers as tf
from support.cases import weights

from peft_materialize import verify

SAVES = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16 be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}


@pytest.mark.parametrize("saved_as", SAVES)
def test_configs_recipes_prompts_and_templates(trained, command, saved_as):
    def save(path, text):
        path.write_bytes(SAVES[saved_as](text.replace("\n", "\r\n")))

    expected = weights(trained.merge(scale=0.5).path)
    output, recipe = trained.root / "été", trained.root / "recipe.yaml"
    for config in (trained.base / "config.json", trained.base / "tokenizer_config.json", trained.adapter_config):
        save(config, config.read_text())
    save(trained.adapter / "chat_template.jinja", "Élan {{ messages }}")
    save(recipe, f"output: {output}\nscale: 0.5\n")
    assert command(*trained.flags, "--config", recipe)[:2] == (0, f"{output}\n")
    assert all(tensor.equal(expected[name]) for name, tensor in weights(output).items())
    assert tf.AutoTokenizer.from_pretrained(output).chat_template == "Élan {{ messages }}"
    assert tf.AutoConfig.from_pretrained(output).model_type == "llama"
    for name, text in (("p.txt", "t5\nt7\n"), ("p.jsonl", '"t5"\n"t7"\n'), ("p.json", json.dumps(["t5", "t7"]))):
        save(trained.root / name, text)
        assert verify(output, logits=True, prompts=trained.root / name).logits["positions"] == 2
