"""The race's figures of docs/choosing.md: race.py [simulated] [vllm]"""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.stats import norm

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))
from support.races import simulate_race  # noqa: E402

CHECKPOINTS, ITEMS, RUNS, FLIPPING = 20, 1319, 400, 0.07
PROGRESS = np.arange(CHECKPOINTS + 1) / CHECKPOINTS
# The expected accuracy of the base, and of each checkpoint.
CURVES = {
    "levels off": 0.35 + 0.15 * (1 - np.exp(-5 * PROGRESS)),
    "peaks, and falls": 0.35 + 0.15 * np.sin(2.4 * PROGRESS),
    "is flat": np.full(CHECKPOINTS + 1, 0.35),
}


def by_difficulty(curve, draw):
    """Each item has a lasting difficulty. Each checkpoint adds its own noise, which flips about 7% of the answers."""
    noise = 0.16
    lasting = draw.normal(0, np.sqrt(1 - noise**2), ITEMS)
    return np.array([lasting + draw.normal(0, noise, ITEMS) < norm.ppf(share) for share in curve], float)


def by_random_walk(curve, draw):
    """Each checkpoint flips 7% of the answers of the one before, so the luck of the items adds up over the run."""
    rows = [draw.random(ITEMS) < curve[0]]
    for before, after in itertools.pairwise(curve):
        fixed, broken = (FLIPPING + after - before) / 2 / (1 - before), (FLIPPING - after + before) / 2 / before
        rows.append(rows[-1] ^ (draw.random(ITEMS) < np.where(rows[-1], broken, fixed)))
    return np.array(rows, float)


def simulated():
    print("| Answers | Accuracy | Flipping | Pick within a point of the best | Items | Said to beat the base |")
    print("|---" * 6 + "|")
    for answers, (name, curve) in itertools.product([by_difficulty, by_random_walk], CURVES.items()):
        draw, runs = np.random.default_rng(0), []
        for _ in range(RUNS):
            raced = simulate_race(right := answers(curve, draw))
            is_near = right[1:].mean(axis=1).max() - right[raced.winner].mean() <= 0.01
            runs.append([np.mean(right[1:] != right[:-1]), is_near, raced.share, raced.beats_base])
        cells = " | ".join(f"{share:.1%}" for share in np.mean(runs, axis=0))
        print(f"| {answers.__name__} | {name} | {cells} |", flush=True)


def in_vllm():
    """The walkthrough's race, and then the same sweep in full."""
    full = (
        "materialize sweep --serve --config sweep.yaml --checkpoints run --results full --target letters --guard sums"
    )
    subprocess.run([sys.executable, ROOT / "scripts" / "walkthrough", "--also", full], check=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["simulated"]:
        {"simulated": simulated, "vllm": in_vllm}[name]()
