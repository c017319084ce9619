"""`ship`: the pick as a model folder, with its evidence. Start with `flow.py`, which calls the rest:

settings.py   the options
models.py     the merge that was scored, or a smaller copy of it
convert.py    a user's converter, and the check of what it wrote
scoring.py    the sweep's evaluations on the smaller copy, and the verdict on it
gain.py       the share of the gain that it keeps
evidence.py   evaluation.json
card.py       README.md, which says the same in words
"""
