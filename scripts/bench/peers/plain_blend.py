"""The usual blend: load both models whole, interpolate, save."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

a_folder, b_folder, output = map(Path, sys.argv[1:4])
a, b = (
    {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    for folder in (a_folder, b_folder)
)
output.mkdir()
save_file(
    {name: torch.lerp(a[name].float(), b[name].float(), 0.5).to(a[name].dtype) for name in a},
    output / "model.safetensors",
)
