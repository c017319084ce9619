import json
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.torch import load, load_file, save, save_file
from support.cases import edit_json, lora, read_json, weights
from support.tiny_models import load_base

from peft_materialize import MaterializeError, merged
from peft_materialize.cli.recipe_file import read_recipe
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.options.recipe import OPTIONS, Recipe, make_recipe
from peft_materialize.formats.tensors.files import read_tensors

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(trained):
    model = load_base("llama", trained.base, torch.bfloat16)
    (trained.base / "model.safetensors").unlink()
    model.save_pretrained(trained.base, max_shard_size="12kB")
    trained.shard = sorted(trained.base.glob("model-*"))[1]
    return trained


def test_a_hub_snapshot_of_symlinks_with_stray_weights(sharded):
    save_file({"stale": torch.ones(2)}, sharded.base / "consolidated.safetensors")
    (sharded.base / "original").mkdir()
    (sharded.base / "original" / "consolidated.00.pth").write_bytes(b"stale")
    for name in ("optimizer.pt", "trainer_state.json", "LICENSE"):
        (sharded.base / name).write_text("{}")
    blobs = sharded.base.rename(sharded.root / "blobs")
    sharded.base.mkdir()
    for path in blobs.iterdir():
        (sharded.base / path.name).symlink_to(f"../blobs/{path.name}")
    sharded.check()
    assert {path.name for path in sharded.output.iterdir() if not path.is_symlink()} == {
        "LICENSE", "config.json", "generation_config.json", "merge_manifest.json", "model.safetensors",
        "tokenizer.json", "tokenizer_config.json",
    }  # fmt: skip
    sharded.refused("is an input", output=blobs)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("family", ["llama", "llama_tied"])
def test_a_pickled_base(case, family, zipped):
    one = case(family).train(lora(target_modules=["q_proj", "lm_head"]))
    state = load_base(family, one.base, torch.bfloat16).state_dict()
    torch.save(state, one.base / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (one.base / "model.safetensors").unlink()
    one.check()
    assert not list(one.output.glob("*.bin"))


def test_shards_keep_under_the_limit_and_the_index_lists_them(trained):
    trained.merge(max_shard_size="5kB")
    shards = {path.name: load_file(path) for path in trained.output.glob("*.safetensors")}
    assert all((trained.output / name).stat().st_size <= 5000 or len(shard) == 1 for name, shard in shards.items())
    assert max(map(len, shards.values())) > 1
    index = read_json(trained.output / INDEX)
    assert index["weight_map"] == {tensor: name for name, shard in shards.items() for tensor in shard}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights(trained.output).values())
    assert trained.error() < 0.04


def remap(one, name):
    edit_json(one.base / INDEX, weight_map=read_json(one.base / INDEX)["weight_map"] | {"lm_head.weight": name})


def huge_header(one):
    with one.shard.open("wb") as file:
        file.write((150_000_000).to_bytes(8, "little"))
        file.truncate(200_000_000)


DAMAGE = {
    "cut": (lambda one: one.shard.write_bytes(one.shard.read_bytes()[:-9]), ["model-00002", "cut short"]),
    "cut header": (lambda one: one.shard.write_bytes(one.shard.read_bytes()[:20]), ["model-00002", "cut short"]),
    "cut adapter": (lambda one: one.adapter_file.write_bytes(b""), ["adapter_model.safetensors", "cut short"]),
    "pointer": (
        lambda one: one.shard.write_text("version https://git-lfs.github.com/spec/v1\n"),
        ["model-00002", "Git LFS"],
    ),
    "missing": (lambda one: one.shard.unlink(), ["model-00002", "missing"]),
    "outside": (lambda one: remap(one, "../adapter/adapter_model.safetensors"), ["outside its folder"]),
    "absolute": (lambda one: remap(one, str(one.shard)), ["outside its folder"]),
    "wrong shard": (lambda one: remap(one, sorted(one.base.glob("model-*"))[-1].name), ["lm_head.weight", "not hold"]),
    "huge header": (huge_header, ["100 MB"]),
    "huge config": (lambda one: one.adapter_config.write_text(" " * 17_000_000), ["adapter_config.json", "16 MB"]),
    "deep": (lambda one: (one.base / "config.json").write_text('{"a":' * 100_000), ["config.json", "too deep"]),
    "not json": (lambda one: one.adapter_config.write_text("{'r': 4}"), ["adapter_config.json", "not valid JSON"]),
    "no config": (lambda one: (one.base / "config.json").unlink(), ["no config.json"]),
    "hqq": (
        lambda one: edit_json(one.base / "config.json", quantization_config={"quant_method": "hqq"}),
        ["hqq", "unquantized base"],
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_files_are_refused_by_name(sharded, name):
    damage, words = DAMAGE[name]
    damage(sharded)
    sharded.refused(*words)


def test_a_base_config_with_a_bom(trained):
    config = trained.base / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    trained.merge()
    assert trained.error() < 0.04  # transformers itself cannot read a BOM


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["F32", "(", "q_proj"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=6), inner, max_size=3),
    max_leaves=6,
)
HARMLESS = [{}, {"quantization_config": None, "lora_dropout": 0.5}]
VALID = save({"a": torch.ones(2, 3), "b": torch.ones(1).bfloat16()})
ENTRY = st.fixed_dictionaries({"dtype": JSON, "shape": JSON | st.just([2]), "data_offsets": JSON | st.just([0, 8])})
METADATA = st.none() | st.dictionaries(st.text(max_size=6), st.text(max_size=6), max_size=3)
HEADERS = st.fixed_dictionaries({}, optional={"a": ENTRY | JSON, "__metadata__": METADATA}).map(
    lambda header: json.dumps(header).encode()
)
FILES = (
    st.binary(max_size=64)
    | HEADERS.map(lambda text: len(text).to_bytes(8, "little") + text + bytes(8))
    | st.tuples(st.integers(0, len(VALID)), st.binary(max_size=3)).map(
        lambda c: VALID[: c[0]] + c[1] + VALID[c[0] + 1 :]
    )
)
properties = settings(max_examples=250, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize("metadata", [[], "text", {"step": 5}])
def test_metadata_that_safetensors_refuses_does_not_keep_whole_tensors_from_being_read(tmp_path, metadata):
    """Releases have merged such files, and the output has metadata of its own."""
    header = json.dumps({"a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}, "__metadata__": metadata}).encode()
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes([3, 4]))
    assert read_tensors(LocalFile(tmp_path / "x.safetensors"))["a"].load().tolist() == [3, 4]


@seed(0)
@properties
@given(FILES)
@example(VALID)
def test_any_weights_file_gives_what_safetensors_gives_or_a_refusal(tmp_path, data):
    (tmp_path / "x.safetensors").write_bytes(data)
    (tmp_path / "x.bin").write_bytes(data)
    with pytest.raises(MaterializeError, match=r"x\.bin"):
        read_tensors(LocalFile(tmp_path / "x.bin"))
    try:
        expected = load(data)
    except SafetensorError:
        expected = None
    try:
        found = {name: source.load() for name, source in read_tensors(LocalFile(tmp_path / "x.safetensors")).items()}
    except MaterializeError as error:
        assert expected is None and "x.safetensors" in error.message
    else:
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "dtype, bits",
    [("F8_E4M3FNUZ", 8), ("F8_E5M2FNUZ", 8), ("F8_E8M0", 8), ("F6_E2M3", 6), ("F6_E3M2", 6), ("F4", 4), ("C64", 64)],
)
def test_every_dtype_of_the_format_is_copied(sharded, dtype, bits):
    data = os.urandom(3 * bits)
    header = json.dumps({"extra": {"dtype": dtype, "shape": [3, 8], "data_offsets": [0, len(data)]}}).encode()
    (sharded.base / "extra.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    weight_map = read_json(sharded.base / INDEX)["weight_map"]
    edit_json(sharded.base / INDEX, weight_map=weight_map | {"extra": "extra.safetensors"})
    written = dict(deserialize((sharded.merge(dtype="float16").path / "model.safetensors").read_bytes()))
    assert written["extra"] == {"dtype": dtype, "shape": [3, 8], "data": data}
    assert merged(sharded.base, sharded.adapter)["extra"].view(torch.uint8).numpy().tobytes() == data


@pytest.mark.parametrize("which", ["adapter/adapter_config.json", "base/config.json"])
def test_any_config_gives_a_plan_or_a_refusal(trained, which):
    original, refused = read_json(trained.root / which), []
    fields = st.sampled_from(
        [*original, "quantization_config", "text_config", "lora_parameters", "transformers_weights"]
    )
    small = JSON.filter(lambda value: "adapter" in which or not isinstance(value, int) or abs(value) < 200)

    @seed(0)
    @settings(properties, max_examples=250 if "adapter" in which else 100)
    @given(
        st.binary(max_size=40)
        | st.dictionaries(fields, small, max_size=2).map(lambda c: json.dumps(original | c).encode())
    )
    @example(json.dumps(original | HARMLESS[0]).encode())
    @example(json.dumps(original | HARMLESS[1]).encode())
    def check(data):
        (trained.root / which).write_bytes(data)
        try:
            assert merged(trained.base, trained.adapter).layers_merged == 4
        except MaterializeError as error:
            assert error.exit_code in (1, 2)
            assert error.hint
            refused.append(data)

    check()
    assert refused and not {json.dumps(original | change).encode() for change in HARMLESS} & set(refused)


@seed(0)
@properties
@given(
    st.binary(max_size=40)
    | st.dictionaries(
        st.sampled_from(["scale", "dtype", "max_memory", "ignore_keys", "workers", "output", "target_modules"]), JSON
    ).map(lambda d: json.dumps(d).encode())
)
@example(b'{"workers": 3}')
def test_any_recipe_gives_options_or_a_refusal(tmp_path, data):
    (tmp_path / "recipe.yaml").write_bytes(data)
    try:
        assert make_recipe(read_recipe(tmp_path / "recipe.yaml") | {"adapter": "a"}).adapter == ("a",)
    except MaterializeError as error:
        assert error.exit_code == 2 and data != b'{"workers": 3}'


def test_a_base_folder_that_also_holds_the_adapter(trained):
    shutil.copytree(trained.adapter, trained.base, dirs_exist_ok=True)
    trained.adapter = trained.base
    trained.check()


VALID_OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "scale": st.floats(-1e6, 1e6),
        "workers": st.integers(1, 999),
        "dtype": st.sampled_from(["auto", "float16"]),
        "base": st.from_regex(r"[ -~]*[!-~]", fullmatch=True),
        "overwrite": st.booleans(),
    },
)


@seed(0)
@properties
@given(VALID_OPTIONS)
def test_any_valid_recipe_gives_its_values(tmp_path, options):
    (tmp_path / "recipe.yaml").write_text(json.dumps(options | {"adapter": "a"}))
    scale = {"scale": (options.get("scale", 1),)}
    found, expected = make_recipe(read_recipe(tmp_path / "recipe.yaml")), Recipe(adapter=("a",), **options | scale)
    assert all(getattr(found, name) == getattr(expected, name) for name in OPTIONS)
