"""One checkpoint in, one model out. Start with `pipeline.py`."""
