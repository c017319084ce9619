"""The run's config beside the base's. Each difference is carried over, known to change nothing, or named."""

import re
from dataclasses import dataclass, field

from ..architecture.configs import Config, text_part, text_settings
from ..architecture.lookup import completed_config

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
    carried: Config = field(default_factory=dict)  # nested as the base's config is
    expected: Config = field(default_factory=dict)  # of the language model, if the adapter's tensors bear it out
    named: list[str] = field(default_factory=list)


def compare_configs(base: Config, run: Config) -> Differences:
    """Fields that the run's config lacks count as the base's."""
    if _compare(base, run) == Differences():
        return Differences()
    # An older transformers spells some fields otherwise, and leaves out those that have their defaults.
    return _compare(completed_config(base), completed_config(run))


def _compare(base: Config, run: Config) -> Differences:
    found = Differences()
    if (part := text_part(base)) and not text_part(run):  # only the container's language model was loaded
        _add(found, base, {part: {key: value for key, value in run.items() if key != "model_type"}}, "")
    else:
        _add(found, base, run if text_part(base) else text_settings(run), "")
    return found


def _add(found: Differences, base: Config, run: Config, path: str, carried: Config | None = None) -> None:
    carried = found.carried if carried is None else carried
    for key, value in run.items():
        if value == base.get(key) or SILENT.fullmatch(key):
            continue
        if key.endswith("_config") and isinstance(value, dict) and isinstance(base.get(key), dict):
            inner: Config = {}
            _add(found, base[key], value, f"{path}{key}.", inner)
            carried |= {key: inner} if inner else {}
        elif key in _CARRIED:
            carried |= {} if value is None and key.endswith("token_id") else {key: value}
        elif key in FOLLOW_THE_TENSORS:
            found.expected[key] = value
        elif key not in base and (not value or value == text_settings(base).get(key)):
            continue  # DeepSpeed, for one, copies a container's hidden_size to its top
        else:
            found.named.append(f"{path}{key} is {value!r:.60} there and {base.get(key)!r:.60} in the base")
