"""Each trainer's format, in a file of its own."""

from . import (  # fmt: skip
    axolotl,
    deepspeed,
    llama_factory,
    mlx,
    nemo,
    openrlhf,
    peft,
    prime_rl,
    sentence_transformers,
    skyrl,
    swift,
    tinker,
    torchtune,
    unsloth,
    verl,
)

# Where a folder fits several, the earlier one's word counts.
_IN_ORDER = (
    peft, verl, skyrl, openrlhf, deepspeed, nemo, prime_rl, axolotl, llama_factory, sentence_transformers, swift,
    torchtune, mlx, tinker, unsloth,
)  # fmt: skip
TRAINERS = tuple(trainer.FORMAT for trainer in _IN_ORDER)
