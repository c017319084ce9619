"""axolotl. It saves the live config.json too, which is read as any run's is."""

from collections.abc import Iterator

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.locations.side_files import holds_weights

from .format import RunFacts, TrainerFormat


def read_run(folder: Subfolder, facts: RunFacts) -> Iterator[str]:
    """ReLoRA merges the adapter into the base at each restart, and saves that base beside the next adapter."""
    if any(map(holds_weights, (folder / "relora").files)):
        facts.moved_base = (folder / "relora").name
        yield "relora/"


FORMAT = TrainerFormat(harmless=(r"tokens_state\.json|merged/",), read_run=read_run)
