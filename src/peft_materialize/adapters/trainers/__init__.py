"""Each trainer's format, in a file of its own."""

from . import mlx, peft, tinker, verl

TRAINERS = (peft.FORMAT, mlx.FORMAT, tinker.FORMAT, verl.FORMAT)
