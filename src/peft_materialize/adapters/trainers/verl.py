"""verl."""

from .format import TrainerFormat

FORMAT = TrainerFormat(
    homes={
        "lora_adapter": ("", "huggingface", "lora_adapter"),
        "actor/lora_adapter": ("actor", "actor/huggingface", "actor/lora_adapter"),
    }
)
