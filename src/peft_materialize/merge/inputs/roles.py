"""The roles that a scan gives to the files of a checkpoint."""

from dataclasses import dataclass
from enum import StrEnum

ADAPTER_CONFIG = "adapter_config.json"
NEW_EMBEDDINGS = "new_embeddings.safetensors"  # the rows of added tokens, in the file that vLLM reads them from
TRAINER_ARGUMENTS = "training_args.bin"  # transformers' Trainer writes it into each folder that it saves


class Role(StrEnum):
    """What a file is for. The values are what `--dry-run` and the manifest show."""

    WEIGHTS = "weights"
    ADAPTER_CONFIG = "adapter config"
    EXTRA_WEIGHTS = "extra weights"  # trained beside an adapter, and saved whole
    BASE_WEIGHTS = "base weights"  # the run changed its base, and saved it
    SIDE_FILE = "side file"  # goes into the output, as the tokenizer does
    RUN_SETTINGS = "run settings"  # says how the model was set up for training
    RECORD = "trainer record"
    CARD = "card or licence"

    TRAINING_STATE = "training state"
    COPY = "copy"  # of the model or of the adapter
    VALUE_HEAD = "value head"
    OTHER_ADAPTER = "other adapter"
    UNRELATED = "unrelated"
    IGNORED = "ignored"
    UNKNOWN = "unknown"

    @property
    def is_used(self) -> bool:
        """Whether a merge reads a file that has this role."""
        roles = list(Role)
        return roles.index(self) < roles.index(Role.TRAINING_STATE)


@dataclass(frozen=True)
class ScannedFile:
    """One file or subfolder of a checkpoint."""

    name: str  # relative to the checkpoint, as in "actor/config.json" or "../config.json". A folder ends in a slash
    role: Role
    reason: str  # such as "ms-swift saves it"
