"""LLaMA-Factory, and TRL's older PPO, which keep a value head outside the adapter."""

import re
from collections.abc import Iterator

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import Subfolder

from .format import RunFacts, TrainerFormat


def value_head(label: str) -> Finding:
    message = (
        f"{label} has a trained value head, which transformers and vLLM have no place for. "
        "The output is the language model alone, and gives no reward"
    )
    return finding("value-head", message)


def read_run(folder: Subfolder, facts: RunFacts) -> Iterator[str]:
    for name in folder.files:
        if re.fullmatch(r"value_head\.(safetensors|bin)", name):
            facts.findings.append(value_head(f"{folder.label}/{name}"))
            yield name


FORMAT = TrainerFormat(read_run=read_run)
