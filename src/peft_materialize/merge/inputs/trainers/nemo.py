"""Automodel, which saves into `model/`, and NeMo-RL, which has it do so below `policy/weights/`."""

from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Config, Prompt, RunFacts, Trainer, holds, mapping, stated_changes, text_in, yaml_in

_SETTINGS = "config.yaml"
_TRAINING_INFO = "training_info.json"
_WEIGHTS = "policy/weights"
_TOKENIZER = "policy/tokenizer"
_MODEL = f"{_WEIGHTS}/model"


def detect(folder: Subfolder) -> bool:
    return holds(folder, r"(automodel_peft_config|training_info|fqn_to_\w+)\.json|step_scheduler\.pt")


def read(folder: Subfolder) -> RunFacts:
    """NeMo-RL saves its settings in each step's folder."""
    if _TRAINING_INFO not in folder.files:
        return RunFacts()
    settings = yaml_in(folder, _SETTINGS)
    if settings is None:
        message = f"{folder.label}/{_SETTINGS} is not valid YAML, so the run's settings are unknown"
        return RunFacts(findings=(finding("unreadable-settings", message),))
    policy = mapping(settings.get("policy"))
    return RunFacts(
        config_changes=stated_changes(policy.get("hf_config_overrides")),
        prompt=_prompt(mapping(settings.get("data")), folder),
        template_defaults=mapping(mapping(policy.get("tokenizer")).get("chat_template_kwargs")),
    )


def _prompt(data: Config, folder: Subfolder) -> Prompt | None:
    """A system prompt is given as text, or as a file on the training machine, of which a copy may lie here."""
    label = f"{folder.label}/{_SETTINGS}"
    for section in (mapping(data.get("train")), mapping(data.get("default")), data):
        if isinstance(section.get("system_prompt"), str):
            return Prompt(label, system=section["system_prompt"] or None)
        path = section.get("system_prompt_file")
        if not path:
            continue
        name = str(path).rpartition("/")[2]
        if name in folder.files:
            return Prompt(label, system=text_in(folder, name) or None)
        return Prompt(label, not_served=f"the system prompt in {path}, of which the step's folder has no copy")
    return None


TRAINER = Trainer(
    "NeMo",
    detect,
    read,
    files={
        r"config\.yaml": Role.RUN_SETTINGS,
        r"(automodel_peft_config|training_info|losses|fqn_to_\w+)\.json": Role.TRAINING_STATE,
        r"(step_scheduler|train_dataloader)\.pt|(optim|rng|dataloader)/": Role.TRAINING_STATE,
    },
    adapter_places={"model": ("model",), _MODEL: (_TOKENIZER, _MODEL)},
    model_places={
        "model": ("model",),
        "consolidated": ("consolidated",),
        "model/consolidated": ("model/consolidated",),
        f"{_MODEL}/consolidated": (_TOKENIZER, f"{_MODEL}/consolidated"),
    },
    shard_places={
        "model": ("model/.hf_metadata",),
        _MODEL: (_TOKENIZER, f"{_MODEL}/.hf_metadata"),
        _WEIGHTS: (_TOKENIZER,),
    },
    step_names=(r"epoch_\d+_step_(\d+)",),
)
