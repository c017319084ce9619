"""Real llama.cpp is the judge."""

import itertools
import json
import os
import resource

import gguf
import pytest
import torch
import transformers as tf
from support.cases import cli, edit_json, lora, read_json, weights
from support.llama_cpp import llama_cpp, llama_program
from support.quantizers import compress
from support.smol import load, smol_adapter, smol_folder
from support.tiny_models import save_adapter
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from peft_materialize import materialize, ship, sweep
from peft_materialize.common.errors import EnvironmentFailure, os_errors
from peft_materialize.common.progress import Progress
from peft_materialize.merge.outputs.gguf.k_quants import K_QUANTS, quantize_file

pytestmark = pytest.mark.slow
TEXT = "It's 2026: the café's 1,234 cats naïvely ate 99% of THE fish!\n\n\tdef f(x): return x**2 🙂"
PROMPT = "the plan of a merge is a folder with a manifest and more " * 2 + "of it"
WORDS = ["".join(parts) for parts in itertools.product("bdfklmprst", "aeiou", "lmnrst", ("", "er", "ing"))]
CORPUS = [" ".join(WORDS)] * 2 + [TEXT[:60], PROMPT] * 9


def assert_same_as_transformers(folder, file, prompt):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    reply = load(folder).generate(ids, min_new_tokens=12, max_new_tokens=12, do_sample=False)[0]
    text = tokenizer.decode(reply, skip_special_tokens=True)[len(prompt) :]
    with llama_cpp(file) as server:
        assert server.tokenize(TEXT) == tokenizer(TEXT).input_ids
        assert server.greedy(prompt, 12) == (reply[ids.shape[1] :].tolist(), text)


def test_a_merged_smollm2(tmp_path, command):
    smol_adapter(tmp_path / "adapter", ["q_proj", "k_proj", "down_proj"])
    merge = materialize(smol_folder(), tmp_path / "adapter")
    file = tmp_path / "model.gguf"
    assert command("gguf", merge.path, "--output", file, "--outtype", "f32")[:2] == (0, f"{file}\n")
    assert_same_as_transformers(merge.path, file, "The history of the steam engine begins")
    assert command("gguf", merge.path, "--output", file, "--outtype", "q8_0", "--overwrite")[0] == 0
    with llama_cpp(file) as server:
        assert "Paris" in server.greedy("The capital of France is", 8)[1]
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items() if "ggml" not in name}
    assert fields["materialize.key"] == merge.manifest["key"]
    assert fields["tokenizer.chat_template"] == tf.AutoTokenizer.from_pretrained(merge.path).chat_template


def save_tokenizer(kind, folder):
    """Trained here, with the splitting rules of transformers' own class for each family."""
    if kind == "sentencepiece":
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=600, special_tokens=special))
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            tf.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
            decoders.ByteLevel(),
        )
        options = dict(special_tokens=["<|endoftext|>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
        tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=600, **options))
    learned = json.loads(tokenizer.to_str())["model"]
    parts = dict(vocab=learned["vocab"], merges=list(map(tuple, learned["merges"])))
    (
        tf.LlamaTokenizer(**parts, add_bos_token=True) if kind == "sentencepiece" else tf.Qwen2Tokenizer(**parts)
    ).save_pretrained(folder)
    if kind == "llama3":
        file = folder / "tokenizer.json"
        file.write_text(file.read_text().replace(r"|\\p{N}|", r"|\\p{N}{1,3}|"))
        edit_json(file, normalizer=None, model=read_json(file)["model"] | {"ignore_merges": True})
        edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


def save_model(folder, model_type, tokenizer="qwen2", **options):
    torch.manual_seed(0)
    sizes = dict(
        vocab_size=608,
        hidden_size=64,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    config = tf.AutoConfig.for_model(model_type, **sizes | options, max_position_embeddings=256, initializer_range=0.3)
    model = tf.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    save_tokenizer(tokenizer, folder)
    # It picks among words alone, since half a character is no text to compare.
    pieces = tf.AutoTokenizer.from_pretrained(folder).batch_decode([[index] for index in range(600)])
    words = [index for index, piece in enumerate(pieces) if piece.isascii() and piece.strip().isalpha()]
    model.lm_head.weight.data[[index for index in range(608) if index not in words]] = 0
    model.save_pretrained(folder)
    return folder


SCALED = dict(rope_theta=500.0, factor=4.0, original_max_position_embeddings=64)


@pytest.mark.parametrize(
    "model_type, tokenizer, options",
    [
        (
            "llama",
            "llama3",
            dict(
                attention_bias=True,
                rope_parameters=SCALED | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0),
            ),
        ),
        ("llama", "sentencepiece", dict(rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=2.0))),
        ("mistral", "sentencepiece", dict(head_dim=32)),
        ("qwen2", "qwen2", dict(rope_parameters=SCALED | dict(rope_type="yarn"))),
        ("qwen3", "qwen2", dict(head_dim=32)),
    ],
)
def test_each_family(tmp_path, command, model_type, tokenizer, options):
    folder = save_model(tmp_path / "model", model_type, tokenizer, **options)
    assert command("gguf", folder, "--output", tmp_path / "model.gguf")[0] == 0
    assert_same_as_transformers(folder, tmp_path / "model.gguf", PROMPT)


@pytest.mark.parametrize("outtype, error", [("f16", 2**-11), ("bf16", 2**-8), ("q8_0", 1 / 200)])
def test_narrower_types(tmp_path, command, outtype, error):
    folder = save_model(tmp_path / "model", "qwen3")
    command("gguf", folder, "--output", tmp_path / "model.gguf", "--outtype", outtype)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    up, expected = stored["blk.1.ffn_up.weight"], weights(folder)["model.layers.1.mlp.up_proj.weight"]
    assert up.tensor_type.name == outtype.upper() and stored["output_norm.weight"].tensor_type.name == "F32"
    assert (
        torch.tensor(gguf.dequantize(up.data, up.tensor_type)) - expected
    ).abs().max() <= error * expected.abs().max()
    with llama_cpp(tmp_path / "model.gguf") as server:
        assert len(server.greedy(PROMPT, 2)[0]) == 2


def test_provenance_is_recorded_only_for_what_was_merged(tmp_path, command):
    base = save_model(tmp_path / "base", "llama")
    save_adapter(load(base), lora(), tmp_path / "adapter")
    folder, file = materialize(base, tmp_path / "adapter").path, tmp_path / "model.gguf"
    edit_json(folder / "tokenizer_config.json", chat_template="mine")
    code, _, err = command("gguf", folder, "--output", file)
    assert code == 0 and "no provenance" in err and "materialize.key" not in gguf.GGUFReader(file).fields
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-4] + bytes(4))
    code, _, err = command("gguf", folder, "--output", file, "--overwrite")
    assert code == 1 and "model.safetensors has another sha256" in err


def test_a_shipped_model_keeps_its_licence_its_base_and_its_scores(tmp_path, command):
    def evaluate(job):
        return [{"id": n, "acc": n < (20 if job.name == "base" else 80)} for n in range(100)]

    base, checkpoint = save_model(tmp_path / "base", "llama"), tmp_path / "run" / "checkpoint-7"
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: ours\n---\n")
    save_adapter(load(base), lora(), checkpoint)
    edit_json(checkpoint / "adapter_config.json", base_model_name_or_path="org/base")
    sweep(base, checkpoint.parent, tmp_path / "scores", evaluate, include_base=True)
    shipped, file = ship(tmp_path / "scores", tmp_path / "shipped"), tmp_path / "model.gguf"
    assert command("gguf", shipped.path, "--output", file)[0] == 0
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    assert (fields["general.license"], fields["general.license.name"]) == ("other", "ours")
    assert fields["general.base_model.0.repo_url"] == "https://huggingface.co/org/base"
    assert json.loads(fields["materialize.evaluation"]) == shipped.evaluation
    assert str(tmp_path) not in repr(fields)
    with llama_cpp(file) as server:
        assert len(server.greedy(PROMPT, 2)[0]) == 2


def test_what_is_not_covered_is_refused_by_name(tmp_path, bases, command):
    folder = save_model(tmp_path / "model", "llama")
    (tmp_path / "mine.gguf").write_bytes(b"GGUF")
    assert command("gguf", folder, "--output", tmp_path / "mine.gguf", "--overwrite")[0] == 2
    edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    for model, words in (
        (bases("phi3"), "Phi3ForCausalLM"),
        (folder, "unknown pre-tokenizer: BPE with NFC then Whitespace"),
    ):
        code, _, err = command("gguf", model, "--output", tmp_path / "model.gguf")
        assert code == 2 and words in err and "convert_hf_to_gguf.py" in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.gguf", "model"]


@pytest.fixture
def quantizer(monkeypatch):
    program = llama_program("llama-quantize")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{program.parent}")
    return program


def stored_tensors(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def test_each_k_quant_holds_the_merge_and_its_provenance(tmp_path, command, quantizer):
    base = save_model(tmp_path / "base", "qwen3", hidden_size=256, intermediate_size=256, head_dim=64)
    save_adapter(load(base), lora(target_modules=["up_proj"]), tmp_path / "adapter", std=0.3)
    merge, file = materialize(base, tmp_path / "adapter"), tmp_path / "out" / "model.gguf"
    expected = weights(merge.path)["model.layers.1.mlp.up_proj.weight"]
    for outtype in K_QUANTS:
        code, _, err = command("gguf", merge.path, "--output", file, "--outtype", outtype, "--overwrite")
        assert code == 0 and "warning" not in err and list(file.parent.iterdir()) == [file]
        up = stored_tensors(file)["blk.1.ffn_up.weight"]
        assert up.tensor_type.name == outtype[:4].upper()
        error = (torch.tensor(gguf.dequantize(up.data, up.tensor_type)) - expected).norm() / expected.norm()
        assert error < 1.5 / 2 ** int(outtype[1])
    assert gguf.GGUFReader(file).fields["materialize.key"].contents() == merge.manifest["key"]
    with llama_cpp(file) as server:
        assert len(server.greedy(PROMPT, 2)[0]) == 2


def test_rows_that_a_k_quant_cannot_hold_are_named(tmp_path, command, quantizer):
    folder = save_model(tmp_path / "model", "llama")
    code, _, err = command("gguf", folder, "--output", tmp_path / "model.gguf", "--outtype", "Q4_K_M")
    assert code == 0 and "wider type than q4_k_m" in err
    with llama_cpp(tmp_path / "model.gguf") as server:
        assert len(server.greedy(PROMPT, 2)[0]) == 2


def test_a_k_quant_without_llama_quantize_says_how_to_get_it(tmp_path, bases, command, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    code, _, err = command("gguf", bases("llama"), "--output", tmp_path / "model.gguf", "--outtype", "q4_k_m")
    assert code == 2 and "llama-quantize" in err and "hint: install llama.cpp" in err and not list(tmp_path.iterdir())


def test_a_failure_of_llama_quantize_names_its_cause(tmp_path, command, quantizer):
    floats = tmp_path / "floats.gguf"
    command("gguf", save_model(tmp_path / "model", "llama"), "--output", floats)
    (tmp_path / "full").symlink_to("/dev/full")
    with pytest.raises(EnvironmentFailure, match=r"No space left on device\nhint: free some space"), os_errors():
        quantize_file(str(quantizer), floats, tmp_path / "full", "q4_k_m", Progress())
    floats.write_bytes(floats.read_bytes()[:100])
    with pytest.raises(EnvironmentFailure, match=r"llama-quantize failed with status 1: .*failed to load model"):
        quantize_file(str(quantizer), floats, tmp_path / "out.gguf", "q4_k_m", Progress())


def test_a_write_that_fails_among_the_tensors_gets_the_usual_error(tmp_path):
    folder = save_model(tmp_path / "model", "llama")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # noqa: E731
    done = cli("gguf", folder, "--output", tmp_path / "model.gguf", preexec_fn=limit)
    assert done.returncode == 3 and "model.gguf: File too large\nhint: free some space" in done.stderr
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_backbone_is_exported_as_the_model_that_transformers_makes_of_it(tmp_path, command, model_type):
    whole, bare = save_model(tmp_path / "whole", model_type, tie_word_embeddings=True), tmp_path / "bare"
    load(whole).model.save_pretrained(bare)
    tf.AutoTokenizer.from_pretrained(whole).save_pretrained(bare)
    assert "embed_tokens.weight" in weights(bare)
    exports = []
    for folder in (whole, bare):
        assert command("gguf", folder, "--output", f"{folder}.gguf")[0] == 0
        exports.append({name: tensor.data.tobytes() for name, tensor in stored_tensors(f"{folder}.gguf").items()})
    assert exports[0] == exports[1]
    edit_json(bare / "config.json", tie_word_embeddings=False)
    code, _, err = command("gguf", bare, "--output", tmp_path / "headless.gguf")
    assert code == 2 and "a backbone with no lm_head.weight" in err


def test_a_quantized_folder_is_read_as_floats(tmp_path, command):
    folder = save_model(tmp_path / "model", "qwen3")
    expected = compress(folder, "FP8_DYNAMIC")["model.layers.1.mlp.up_proj.weight"]
    assert command("gguf", folder, "--output", tmp_path / "model.gguf")[0] == 0
    assert torch.tensor(stored_tensors(tmp_path / "model.gguf")["blk.1.ffn_up.weight"].data).equal(expected)
