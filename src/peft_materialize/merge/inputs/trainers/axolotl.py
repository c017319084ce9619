"""axolotl. The config.json that it saves in the run's folder is read by `live_config`."""

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.locations.side_files import CARD, holds_weights
from peft_materialize.merge.inputs.roles import Role

from .trainer import RunFacts, Trainer, holds, text_in


def detect(folder: Subfolder) -> bool:
    return holds(folder, r"tokens_state\.json|relora/") or "axolotl version:" in text_in(folder, CARD)


def read(folder: Subfolder) -> RunFacts:
    """ReLoRA merges the adapter into the base at each restart, and saves that base beside the next adapter."""
    relora = folder / "relora"
    if "relora" in folder.folders and any(map(holds_weights, relora.files)):
        return RunFacts(moved_base=relora)
    return RunFacts()


TRAINER = Trainer(
    "axolotl",
    detect,
    read,
    files={r"tokens_state\.json": Role.TRAINING_STATE, "merged/": Role.COPY, "relora/": Role.BASE_WEIGHTS},
)
