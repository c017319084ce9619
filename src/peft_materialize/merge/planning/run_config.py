"""Compares a run's config with the base's. Each difference is carried over, known to change nothing, or named."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.configs import Config, for_text_model, text_part, text_settings, with_changes
from peft_materialize.formats.architecture.lookup import completed_config

_CARRIED = (
    "rope_parameters", "rope_scaling", "rope_theta", "max_position_embeddings", "original_max_position_embeddings",
    "id2label", "label2id", "problem_type", "pad_token_id", "bos_token_id", "eos_token_id",
)  # fmt: skip
FOLLOW_THE_TENSORS = ("vocab_size", "tie_word_embeddings")
# What loading, training and saving set, and what only matters while training or to `generate`.
SILENT = re.compile(
    r"_.*|use_cache|(torch_)?dtype|use_bfloat16|.*_version|name_or_path|model_name|architectures|auto_map|unsloth_.*"
    r"|.*quantization(_config)?|transformers_weights|.*_implementation|use_flash_attn|gradient_checkpointing"
    r"|.*(dropout|pdrop|layerdrop|drop_path|jitter).*|output_(attentions|hidden_states|router_logits|past|scores)"
    r"|return_dict.*|.*loss.*|pretraining_tp|initializer_range|keys_to_ignore_at_inference|num_labels|is_peft_model"
    r"|task_specific_params|torchscript|tf_legacy.*|pruned_heads|tokenizer_class|finetuning_task|prefix"
    r"|(max|min)_length|do_sample|early_stopping|num_(beam|return).*|temperature|top_[kp]|typical_p|.*_penalty"
    r"|.*ngram_size|bad_words_ids|forced_.*|.*suppress_tokens|remove_invalid_values"
)


@dataclass
class Differences:
    """The fields in which a run's config differs from the base's, by what becomes of each."""

    carried: Config = field(default_factory=dict)  # nested as the base's config is
    unproven: Config = field(default_factory=dict)  # carried too, unless they turn out to change a shape
    expected: Config = field(default_factory=dict)  # of the language model, which the adapter's tensors must match
    named: list[str] = field(default_factory=list)  # the others, in words


def compare_configs(base: Config, run: Config) -> Differences:
    """Return how the run's config differs. Fields that it lacks count as the base's."""
    if _compare(base, _nested_like(base, run), {}) == Differences():
        return Differences()
    # An older transformers spells some fields otherwise, and leaves out those that have their defaults.
    complete = completed_config(base)
    carriable = _shared_fields(_known_fields(base), _nested_like(complete, run))
    return _compare(complete, _nested_like(complete, completed_config(run)), carriable)


def config_from_arguments(base: Config, config_changes: Callable[[Config], Config]) -> Config:
    """Return the config that a trainer built from the base's. `config_changes` is that of `RunFacts`."""
    text = text_settings(completed_config(base))
    changes = dict(config_changes(text))
    # transformers keeps all of RoPE's settings in one mapping, and takes them under three names.
    rope = dict(changes.pop("rope_scaling", {})) | dict(changes.pop("rope_parameters", {}))
    if "type" in rope:
        rope = {"rope_type": rope.pop("type")} | rope
    if "rope_theta" in changes:
        rope["rope_theta"] = changes.pop("rope_theta")
    if rope:
        changes["rope_parameters"] = (text.get("rope_parameters") or {}) | rope
    return with_changes(base, for_text_model(base, changes))


def _nested_like(base: Config, run: Config) -> Config:
    """Return the run's config with its language model where the base's config has it."""
    part = text_part(base)
    if part and not text_part(run):  # only the container's language model was loaded
        return {part: {key: value for key, value in run.items() if key != "model_type"}}
    return run if text_part(base) else text_settings(run)


def _known_fields(config: Config) -> Config:
    """Return the defaults of the config's class and of its parts' classes, if transformers has such classes."""

    def types_only(part: Config) -> Config:
        inner = {key: types_only(value) for key, value in part.items() if _is_part(key, value)}
        return {key: value for key, value in inner.items() if value} | {
            key: value for key, value in part.items() if key == "model_type"
        }

    try:
        return completed_config(types_only(config))
    except MaterializeError:
        return {}


def _shared_fields(known: Config, run: Config) -> Config:
    """Return the known fields that the run states itself. A model of another type has none."""
    if run.get("model_type", known.get("model_type")) != known.get("model_type"):
        return {}
    return {
        key: _shared_fields(known[key], value) if _is_part(key, value) and isinstance(known[key], dict) else value
        for key, value in run.items()
        if key in known
    }


def _is_part(key: str, value: object) -> bool:
    return key.endswith("_config") and isinstance(value, dict)


def _compare(base: Config, run: Config, carriable: Config, path: str = "") -> Differences:
    found = Differences()
    for key, value in run.items():
        if value == base.get(key) or SILENT.fullmatch(key):
            continue
        if _is_part(key, value) and isinstance(base.get(key), dict):
            inner = _compare(base[key], value, carriable.get(key) or {}, f"{path}{key}.")
            if inner.carried:
                found.carried[key] = inner.carried
            if inner.unproven:
                found.unproven[key] = inner.unproven
            found.expected |= inner.expected
            found.named += inner.named
        elif key in _CARRIED:
            if value is not None or not key.endswith("token_id"):
                found.carried[key] = value
        elif key in FOLLOW_THE_TENSORS:
            found.expected[key] = value
        elif key in carriable and not key.endswith("_config"):
            found.unproven[key] = value
        elif key not in base and (not value or value == text_settings(base).get(key)):
            continue  # DeepSpeed, for one, copies a container's hidden_size to its top
        else:
            found.named.append(f"{path}{key} is {value!r:.60} there and {base.get(key)!r:.60} in the base")
    return found
