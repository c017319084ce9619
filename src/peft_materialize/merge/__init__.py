"""One checkpoint in, one model out. Start with `pipeline.py`, which runs the rest in this order.

    inputs/       the scan of a checkpoint's files, each trainer's rules, and the readers of bases and adapters
    planning/     the frozen spec, whose digest is the key, and the planners and audits that work from it
    identity.py   whether a stored merge is the wanted one, and what differs if it is not
    outputs/      the look-up that decides on a hit, and a target for each kind of destination
    compute/      the plan as plain data, and the kernels and engines that compute its tensors
    checks/       hashes, and the logit check

`cache/` keeps merges by their keys. `manifest.py` describes an output, and `migrations.py` reads older releases' ones.
"""
