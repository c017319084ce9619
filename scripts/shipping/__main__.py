"""Run the commands of docs/shipping.md that show their output, which gives its figures.

    "$(scripts/env)/bin/python" scripts/shipping [FOLDER]

It downloads SmolLM2-135M-Instruct, and installs llm-compressor with scripts/quantizers-env.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def main(folder):
    shutil.copytree(Path(__file__).parent / "example", folder, dirs_exist_ok=True)
    shutil.copy(ROOT / "configs" / "w4a16.py", folder)
    env = os.environ | {"PYTHON": sys.executable, "MATERIALIZE_CACHE": str(folder / ".cache")}
    compressor = subprocess.check_output([ROOT / "scripts" / "quantizers-env", "compressor"], env=env, text=True)
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), compressor.strip()])
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    page = (ROOT / "docs" / "shipping.md").read_text().replace("\\\n", " ")
    for command in re.findall(r"^\$ (.*)", page, re.MULTILINE):
        print(f"\n$ {command}", flush=True)
        subprocess.run(command, shell=True, cwd=folder, env=env, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch).resolve())
