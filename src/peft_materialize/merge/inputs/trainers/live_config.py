"""Any trainer that saves the config of the model in training beside its adapter, as axolotl, verl and LLaVA do."""

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.formats.quantization.settings import find_settings
from peft_materialize.merge.inputs.base import CONFIG
from peft_materialize.merge.inputs.roles import Role

from .trainer import RunFacts, Trainer


def detect(folder: Subfolder) -> bool:
    """A config of transformers names its model's type, which a user's own config.json does not."""
    if CONFIG not in folder.files:
        return False
    facts = read(folder)
    return facts.config is None or "model_type" in facts.config


def read(folder: Subfolder) -> RunFacts:
    file = folder.open(CONFIG)
    try:
        config = file.read_object()
    except (Cancelled, EnvironmentFailure):
        raise
    except MaterializeError as error:
        message = f"{error.message}, so the run's settings were not compared with the base's"
        return RunFacts(findings=(finding("unreadable-settings", message),))
    return RunFacts(config=config, config_label=file.label, quantization=find_settings(config, {}))


TRAINER = Trainer("transformers", detect, read, files={r"config\.json": Role.RUN_SETTINGS})
