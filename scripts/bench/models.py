"""Random checkpoints of real shapes, and adapters for them, written in little memory.

python models.py FOLDER KIND   makes FOLDER/base and FOLDER/lora, and for "3b" also other adapters
"""

import itertools
import json
import math
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

SHARD_BYTES = 5_000_000_000
# kind -> layers, hidden, intermediate, heads, key-value heads, vocabulary, experts
KINDS = {
    "3b": (28, 3072, 8192, 24, 8, 128256, 0),
    "nf4": (28, 3072, 8192, 24, 8, 128256, 0),
    "1.6gb": (7, 3072, 8192, 24, 8, 32064, 0),
    "16gb": (70, 3072, 8192, 24, 8, 320640, 0),
    "1 layer": (1, 3072, 8192, 24, 8, 8016, 0),
    "4 layers": (4, 3072, 8192, 24, 8, 8016, 0),
    "many": (61, 64, 32, 4, 2, 1000, 256),
    "moe": (8, 2048, 512, 16, 4, 128256, 128),
}
ITEM_BYTES = {"BF16": 2, "F32": 4, "U8": 1}


def describe(kind):
    layers, hidden, inner, heads, kv_heads, vocabulary, experts = KINDS[kind]
    kv = hidden // heads * kv_heads
    block = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    block |= {f"self_attn.{x}_proj": (rows, hidden) for x, rows in zip("qkvo", (hidden, kv, kv, hidden), strict=True)}
    mlp = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    for holder in [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]:
        block |= {f"{holder}.{name}": shape for name, shape in mlp.items()}
    config = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": vocabulary,
        "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "head_dim": hidden // heads, "tie_word_embeddings": True,
    }  # fmt: skip
    if experts:
        block |= {"mlp.gate": (experts, hidden)} | {f"self_attn.{x}_norm": (hidden // heads,) for x in "qk"}
        config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": experts}
        config |= {"moe_intermediate_size": inner}
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden)}
    shapes |= {f"model.layers.{i}.{name}.weight": shape for i in range(layers) for name, shape in block.items()}
    return config, shapes | {"model.norm.weight": (hidden,)}


def raw(tensor):
    return memoryview(tensor.contiguous().view(-1).view(torch.uint8).numpy())


def stored_tensors(shapes, nf4):
    """name -> dtype, shape, and bytes that are repeated to fill it"""
    noise, tensors, quantized = raw((torch.randn(33_554_393) * 0.02).bfloat16()), {}, {}
    for name, shape in shapes.items():
        if not nf4 or "_proj" not in name:
            tensors[name] = "BF16", shape, noise
            continue
        if shape not in quantized:
            from bitsandbytes.functional import quantize_4bit

            packed, state = quantize_4bit((torch.randn(shape) * 0.02).bfloat16(), quant_type="nf4")
            quantized[shape] = {"": packed} | {f".{key}": value for key, value in state.as_dict(packed=True).items()}
        for suffix, value in quantized[shape].items():
            tensors[name + suffix] = "U8" if value.dtype == torch.uint8 else "F32", tuple(value.shape), raw(value)
    return dict(sorted(tensors.items(), key=lambda item: item[1][0] == "U8"))  # keeps the floats aligned


def size_of(entry):
    return ITEM_BYTES[entry[0]] * math.prod(entry[1])


def write_shard(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, entry in tensors.items():
        header[name] = {"dtype": entry[0], "shape": entry[1], "data_offsets": [end, end := end + size_of(entry)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in tensors.values():
            for offset in range(0, size_of(entry), len(entry[2])):
                file.write(entry[2][: size_of(entry) - offset])


def write_base(folder, config, tensors):
    folder.mkdir(parents=True)
    shards, room = [], 0
    for name, entry in tensors.items():
        if size_of(entry) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = entry
        room -= size_of(entry)
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        write_shard(folder / (file := f"model-{number:05}-of-{len(shards):05}.safetensors"), shard)
        weight_map |= dict.fromkeys(shard, file)
    words = {"type": "WordLevel", "vocab": {"<unk>": 0}, "unk_token": "<unk>"}
    side_files = {
        "model.safetensors.index.json": {"metadata": {}, "weight_map": weight_map},
        "config.json": config,
        "tokenizer.json": {"version": "1.0", "added_tokens": [], "model": words},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for file, content in side_files.items():
        (folder / file).write_text(json.dumps(content))


def write_adapter(folder, config, shapes, rank=16, dora=False):
    """On all linear layers, and on fused experts as PEFT adapts them."""
    folder.mkdir()
    targets = {name[:-7]: (*shape, 1) for name, shape in shapes.items() if "_proj" in name and "experts" not in name}
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": dora, "peft_version": "0.22.0"}
    settings["target_modules"] = sorted({module.rpartition(".")[2] for module in targets})
    if experts := config.get("num_experts"):
        hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        for layer in range(config["num_hidden_layers"]):
            targets[f"model.layers.{layer}.mlp.experts.base_layer"] = 2 * inner, hidden, experts
            targets[f"model.layers.{layer}.mlp.experts"] = hidden, inner, experts
    weights = {}
    for module, (rows, columns, count) in targets.items():
        parts = {"lora_A.weight": torch.randn(rank * count, columns), "lora_B.weight": torch.randn(rows, rank * count)}
        parts |= {"lora_magnitude_vector": torch.full((rows,), columns**0.5)} if dora else {}
        weights |= {f"base_model.model.{module}.{part}": value * 0.02 for part, value in parts.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def write_tokenizer(folder, size):
    """As large as Llama 3's for its vocabulary, and with the truncation that training leaves in an adapter's."""
    words = ("".join(letters) for length in range(1, 10) for letters in itertools.product("abcd", repeat=length))
    tokens = list(itertools.islice(words, size))
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}}
    model["merges"] = [[token[:cut], token[cut:]] for token in tokens for cut in (1, 2) if cut < len(token)]
    truncation = None if folder.name == "base" else {"max_length": 1024, "strategy": "LongestFirst", "stride": 0}
    definition = {"version": "1.0", "truncation": truncation, "padding": None, "added_tokens": [], "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(definition, indent=2))


def write_record(folder, base, config):
    """With the callback's own fingerprints of the base. A merge reads none of the log-probabilities."""
    import msgspec
    from safetensors import safe_open
    from transformers import AutoTokenizer

    from peft_materialize.merge.inputs.adapters.record import RECORD, Sample, TrainerRecord, encode
    from peft_materialize.trainer.shards import _local_weight
    from peft_materialize.trainer.weights import _join_samples, _sample_shard

    model = SimpleNamespace(added_tokens=[], vocabulary_size=config["vocab_size"])
    files = [safe_open(path, "pt") for path in base.glob("*.safetensors")]
    weights = (_local_weight(name, file.get_tensor(name), False) for file in files for name in file.offset_keys())
    prints = {weight.key: _join_samples([_sample_shard(weight.key, weight, model)]) for weight in weights}
    tokens = encode(AutoTokenizer.from_pretrained(folder), "abcd" * 8, config["vocab_size"])
    record = TrainerRecord(config, None, "bfloat16", [Sample("abcd" * 8, tokens, [], [], [])], fingerprints=prints)
    (folder / RECORD).write_bytes(msgspec.json.encode(record))


def write_other_methods(folder):
    import peft
    import transformers

    targets = {"target_modules": "all-linear"}
    configs = {
        "LoHa": peft.LoHaConfig(r=16, init_weights=False, **targets),
        "OFT": peft.OFTConfig(oft_block_size=32, init_weights=False, **targets),
        "IA3": peft.IA3Config(
            target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
        ),
        "PiSSA": peft.LoraConfig(r=16, init_lora_weights=False, **targets),
    }
    for name, config in configs.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
        adapted = peft.get_peft_model(model, config)
        if name == "PiSSA":  # only merging needs its SVD
            adapted.peft_config["default"].init_lora_weights = "pissa"
        adapted.save_pretrained(folder / name)


def main(folder, kind):
    torch.manual_seed(0)
    config, shapes = describe(kind)
    if kind == "nf4":
        config["quantization_config"] = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
        }
    write_base(folder / "base", config, stored_tensors(shapes, kind == "nf4"))
    write_adapter(folder / "lora", config, shapes)
    if kind == "3b":
        write_adapter(folder / "dora", config, shapes, dora=True)
        write_adapter(folder / "rank256", config, shapes, rank=256)
        for name in ("qv-1", "qv-2"):
            write_adapter(folder / name, config, {k: v for k, v in shapes.items() if "q_proj" in k or "v_proj" in k})
    if "layer" in kind:
        write_other_methods(folder)
    for path in folder.iterdir():
        write_tokenizer(path, config["vocab_size"])
    if kind == "3b":
        shutil.copy(folder / "base" / "tokenizer_config.json", shutil.copytree(folder / "lora", folder / "recorded"))
        write_record(folder / "recorded", folder / "base", config)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
