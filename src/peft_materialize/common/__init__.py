"""What every other area needs, and that knows nothing of models.

Start with `errors.py` and `findings/`, which say how the product refuses or warns.

    errors.py, findings/    exit codes; the catalogue of findings, and the gate that refuses or passes them
    options/                every option, declared once for flags, recipes and Python keywords
    files/                  digests, durable writes and atomic publishing on a local disk
    locations/              one interface to a folder on disk, on the Hub or in a bucket
    processes/              child processes that end when we do
    progress.py, units.py, version.py
"""
