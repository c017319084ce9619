"""The k-quants, which only llama.cpp's own `llama-quantize` can write."""

import re
import shutil
import subprocess
from pathlib import Path

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.progress import Progress

# Those that need no importance matrix. A name without a size is llama.cpp's alias for the medium one.
K_QUANTS = (
    "q2_k", "q3_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k", "q4_k_s", "q4_k_m", "q5_k", "q5_k_s", "q5_k_m", "q6_k",
)  # fmt: skip
_PROGRAM = "llama-quantize"
_FALLBACKS = re.compile(r"(\d+) of (\d+) tensor\(s\) required fallback")


def find_quantizer(outtype: str) -> str:
    if not (program := shutil.which(_PROGRAM)):
        raise MaterializeError(
            f"--outtype {outtype} needs {_PROGRAM}, which is not on the PATH",
            "install llama.cpp (conda install -c conda-forge llama.cpp), or use --outtype q8_0",
        )
    return program


def least_size(outtype: str, parameters: int) -> int:
    """The name gives the bits of a weight, before scales."""
    return parameters * int(outtype[1]) // 8


def quantize_file(program: str, floats: Path, result: Path, outtype: str, progress: Progress) -> None:
    progress.on_stage(f"quantizing to {outtype}", 0)
    command = [program, str(floats), str(result), outtype.upper()]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
        try:
            for line in process.stdout or ():  # one for each tensor
                lines.append(line.strip())
                progress.advance()
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        # A full disk is only an "iostream error" to the program. Writing on gives the system's own reason.
        with result.open("ab") as file:
            file.write(bytes(1 << 20))
        cause = next((line for line in lines if "failed to quantize" in line), lines[-1] if lines else "no output")
        raise EnvironmentFailure(
            f"{program} failed with status {process.returncode}: {cause}", "update llama.cpp, or use --outtype q8_0"
        )
    if fallbacks := _FALLBACKS.search("\n".join(lines)):
        progress.on_warning(
            f"{fallbacks[1]} of {fallbacks[2]} tensors are stored in a wider type than {outtype}, "
            "because k-quants need rows that are a multiple of 256"
        )
