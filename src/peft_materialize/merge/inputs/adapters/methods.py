"""Which PEFT methods are merged, and how. A method that is not listed here is refused."""

from peft_materialize.common.errors import MaterializeError

from .config import AdapterConfig

CHECKED_PEFT = (0, 22)
STREAMED = ("LORA", "TRAINABLE_TOKENS")
THROUGH_PEFT = (
    "ADALORA", "ADAMSS", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA", "GRALORA", "HIRA",
    "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "MISS", "OFT", "OSF", "PACA", "PEANUT", "PSOFT", "PVERA", "RANDLORA",
    "ROAD", "SHIRA", "SUPERTUNING", "TINYLORA", "UNILORA", "VBLORA", "VERA", "WAVEFT",
)  # fmt: skip
# What these do to one module depends on the others, so they need the whole model.
WHOLE_MODEL = ("FROD", "TINYLORA", "UNILORA")

UNMERGED_HINT = "evaluate it unmerged, with PeftModel.from_pretrained"
_CONVERT = "save it again as plain LoRA, with save_pretrained(path_initial_model_for_weight_conversion=...)"
_PROMPT = "it adds tokens or attention states to the input, and changes no weight"
_ROUTED = "it mixes several adapters for each input"
REFUSED = {
    **dict.fromkeys(
        ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT", "CPT",
         "CARTRIDGE"),
        _PROMPT,
    ),
    "XLORA": _ROUTED + " (X-LoRA)",
    "POLY": _ROUTED,
    "LILY": _ROUTED,
    "SHADOW": "it adds a network of its own",
}  # fmt: skip

# Fields of a LoRA's config -> the variant that each switches on, and why it cannot be merged.
_REFUSED_FIELDS = {
    "alora_invocation_tokens": ("aLoRA", "it applies only after its invocation tokens"),
    "arrow_config": ("Arrow", _ROUTED),
    "layer_replication": ("layer_replication", "it adds layers that the base does not have"),
    "use_qalora": ("QA-LoRA", "it belongs to a GPTQ base"),
}
VARIANT_FIELDS = ("velora_config", "monteclora_config", "kasa_config", "use_bdlora")
_PLAIN_FIELDS = ("use_dora", "use_rslora", "megatron_config", "loftq_config", "eva_config", "corda_config",
                 "astra_config", "lora_ga_config")  # fmt: skip

# init_lora_weights
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
MOVING_INITS = ("pissa", "olora", "loftq")
_DATA_INITS = {"lora_ga": "LoRA-GA", "corda": "CorDA", "astra": "Astra"}


def initialisation(config: AdapterConfig) -> str:
    """Return `init_lora_weights` as lowercase text, such as "true" or "pissa"."""
    return str(config.get("init_lora_weights", True)).lower()


def names_a_variant(field: str) -> bool:
    """Return whether a config field is named as PEFT names those that switch a variant of LoRA on."""
    return field.startswith("use_") or field.endswith("_config")


def is_plain_lora(config: AdapterConfig) -> bool:
    """Return whether the adapter's tensors are A, B and their usual companions."""
    return config.method in STREAMED and not any(config.get(name) for name in VARIANT_FIELDS)


def moves_base(config: AdapterConfig) -> bool:
    """Return whether the adapter's initialisation changed the base's weights, as PiSSA does."""
    return config.method == "LORA" and initialisation(config) in MOVING_INITS


def needs_peft(config: AdapterConfig) -> bool:
    """Return whether only PEFT's own code can say what the adapter does to a weight."""
    return moves_base(config) or not is_plain_lora(config)


def check_method(config: AdapterConfig) -> None:
    """Refuse a method or a variant that cannot be merged exactly."""

    def refuse(what: str, why: str, hint: str) -> MaterializeError:
        return MaterializeError(f"{config.label}: {what} cannot be merged exactly: {why}", hint)

    unchecked = "this release has not checked it against PEFT"
    upgrade = f"upgrade peft-materialize, or {UNMERGED_HINT}"
    if config.method in REFUSED:
        raise refuse(config.method, REFUSED[config.method], UNMERGED_HINT)
    if config.method not in STREAMED + THROUGH_PEFT:
        raise refuse(f"the method {config.method}", unchecked, upgrade)
    for name, (variant, why) in _REFUSED_FIELDS.items():
        if config.get(name):
            raise refuse(name if variant == name else f"{variant} ({name})", why, UNMERGED_HINT)
    if config.method != "LORA":
        return
    init = initialisation(config)
    if init.startswith("pissa_niter"):
        raise refuse(init, "it moved the base by a random SVD that cannot be repeated", _CONVERT)
    if init in _DATA_INITS:
        raise refuse(f"{_DATA_INITS[init]} ({init})", "it moved the base using training data", _CONVERT)
    if init not in _PLAIN_INITS + MOVING_INITS:
        raise refuse(f"init_lora_weights={init}", unchecked, upgrade)
    if (config.peft_version or CHECKED_PEFT)[:2] > CHECKED_PEFT:
        for name, value in config.values.items():
            if value and names_a_variant(name) and name not in _PLAIN_FIELDS + VARIANT_FIELDS:
                raise refuse(f"the LoRA variant {name}", unchecked, upgrade)
