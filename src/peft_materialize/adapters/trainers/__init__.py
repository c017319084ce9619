"""Each trainer's format, in a file of its own."""

from . import axolotl, llama_factory, mlx, peft, sentence_transformers, swift, tinker, torchtune, unsloth, verl

TRAINERS = tuple(
    trainer.FORMAT
    for trainer in (peft, axolotl, llama_factory, mlx, sentence_transformers, swift, tinker, torchtune, unsloth, verl)
)
