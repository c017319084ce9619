"""Keeping lm-eval and Inspect warm: their Python is started once, and forked for each attempt. Start with `pool.py`.

pool.py       the sweep's side
parent.py     the script that runs in the harness's Python, and forks
preloads.py   what is done there once for each harness, in place of once for each attempt
"""
