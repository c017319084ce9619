"""The cache of merged models, each stored under its key. Start with `entries.py`.

entries.py         lists and removes entries
leases.py          protects the entries that are in use
shared_shards.py   stores the shards that several entries have in common only once
pruning.py         keeps the cache within a size or an age
"""
