"""Writes the k-quants by running llama.cpp's `llama-quantize`, since the `gguf` package cannot."""

import re
import shutil
import subprocess
from pathlib import Path

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.progress import Progress

# The types that need no importance matrix. A name without a size is llama.cpp's alias for the medium one.
K_QUANTS = (
    "q2_k", "q3_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k", "q4_k_s", "q4_k_m", "q5_k", "q5_k_s", "q5_k_m", "q6_k",
)  # fmt: skip
_PROGRAM = "llama-quantize"
_FALLBACKS = re.compile(r"(\d+) of (\d+) tensor\(s\) required fallback")


def find_quantizer(outtype: str) -> str:
    """Return the path of `llama-quantize`, or raise with a hint on how to install it."""
    program = shutil.which(_PROGRAM)
    if not program:
        raise MaterializeError(
            f"--outtype {outtype} needs {_PROGRAM}, which is not on the PATH",
            "install llama.cpp (conda install -c conda-forge llama.cpp), or use --outtype q8_0",
        )
    return program


def least_size(outtype: str, parameters: int) -> int:
    """Return a lower bound on the file's size in bytes. The digit in the type's name is the bits per weight."""
    return parameters * int(outtype[1]) // 8


def quantize_file(program: str, floats: Path, result: Path, outtype: str, progress: Progress) -> None:
    """Quantize the GGUF file `floats` into `result`."""
    progress.on_stage(f"quantizing to {outtype}", 0)
    command = [program, str(floats), str(result), outtype.upper()]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
        try:
            for line in process.stdout or ():  # it prints a line for each tensor
                lines.append(line.strip())
                progress.advance()
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        # The program reports a full disk only as an "iostream error". Appending to its file raises the real error.
        with result.open("ab") as file:
            file.write(bytes(1 << 20))
        last_line = lines[-1] if lines else "no output"
        cause = next((line for line in lines if "failed to quantize" in line), last_line)
        raise EnvironmentFailure(
            f"{program} failed with status {process.returncode}: {cause}", "update llama.cpp, or use --outtype q8_0"
        )
    fallbacks = _FALLBACKS.search("\n".join(lines))
    if fallbacks:
        progress.on_warning(
            f"{fallbacks[1]} of {fallbacks[2]} tensors are stored in a wider type than {outtype}, "
            "because k-quants need rows that are a multiple of 256"
        )
