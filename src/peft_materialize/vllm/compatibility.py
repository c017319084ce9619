"""What a running vLLM cannot take on by reloading its weights."""

import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ..architecture.introspect import model_class
from ..architecture.quiet import building
from ..checkpoints.base import CONFIG
from ..checkpoints.overlay import side_object
from ..checkpoints.side_files import is_tokenizer_file
from ..errors import MaterializeError, library_errors
from ..operations.adapter_merge import AdapterMerge
from ..storage.digests import LocalFile

_RESTART = "merge it with materialize, and start vLLM on that folder"
_SHAPE_FIELDS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "num_experts", "num_local_experts", "moe_intermediate_size",
    "tie_word_embeddings",
)  # fmt: skip


def refuse_other_model(merge: AdapterMerge, served: Any) -> None:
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


def refuse_other_tokenizer(merge: AdapterMerge, served: Any) -> None:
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
