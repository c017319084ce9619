"""A sample of scripts/architectures: types that have been refused or wrong, and some of each kind."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts" / "architectures"
SAMPLES = {
    "all linear layers": ["inkling2_text", "mistral_large4", "unlimited_ocr", "deepseek_v3", "jamba", "bart", "gemma3"],
    "embedding and head": ["--ends", "dory", "inkling_text", "muse_glimmer", "gemma3_text", "falcon", "m2m_100"],
    "text tower": ["--text-tower", "granite_speech", "instructblip"],
}


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES)
def test_each_type_is_right_or_rightly_refused(sample):
    done = subprocess.run([sys.executable, SCRIPT, *SAMPLES[sample]], capture_output=True, text=True)
    count = sum(not word.startswith("--") for word in SAMPLES[sample])
    assert done.stdout == f"{count}/{count} right, 0 silently wrong, 0 not buildable\n", done.stderr
