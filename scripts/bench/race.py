"""The race's figures of docs/choosing.md: race.py [simulated] [vllm]"""

import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))
from support.races import simulate_race  # noqa: E402

CHECKPOINTS, ITEMS, RUNS, FLIPPING = 20, 1319, 400, 0.07
PROGRESS = np.arange(CHECKPOINTS + 1) / CHECKPOINTS
# The expected accuracy of the base, and of each checkpoint.
CURVES = {
    "levels off": 0.35 + 0.15 * (1 - np.exp(-5 * PROGRESS)),
    "peaks, and falls": 0.35 + 0.15 * np.sin(2.4 * PROGRESS),
    "still rises": 0.35 + 0.15 * PROGRESS,
    "is flat": np.full(CHECKPOINTS + 1, 0.35),
}


def answers(curve, draw):
    """Each checkpoint changes FLIPPING of the answers of the one before."""
    rows = [draw.random(ITEMS) < curve[0]]
    for before, after in zip(curve, curve[1:], strict=False):  # noqa: RUF007
        fixed, broken = (FLIPPING + after - before) / 2 / (1 - before), (FLIPPING - after + before) / 2 / before
        rows.append(rows[-1] ^ (draw.random(ITEMS) < np.where(rows[-1], broken, fixed)))
    return np.array(rows, float)


def simulated():
    print("| The run's accuracy | Pick within a point of the best | Items | Said to beat the base |\n|---|---|---|---|")
    for name, curve in CURVES.items():
        draw, near, shares, claims = np.random.default_rng(0), [], [], []
        for _ in range(RUNS):
            raced = simulate_race(right := answers(curve, draw))
            near.append(right[1:].mean(axis=1).max() - right[raced.winner].mean() <= 0.01)
            shares.append(raced.share)
            claims.append(raced.beats_base)
        print(f"| {name} | {np.mean(near):.1%} | {max(shares):.1%} | {np.mean(claims):.1%} |", flush=True)


def in_vllm():
    """The walkthrough's race, and then the same sweep in full."""
    full = "materialize sweep --config sweep.yaml --checkpoints run --results full --target letters --guard sums"
    subprocess.run([sys.executable, ROOT / "scripts" / "walkthrough", "--also", full], check=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["simulated"]:
        {"simulated": simulated, "vllm": in_vllm}[name]()
