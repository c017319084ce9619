"""The plan as plain data (`plan.py`, `edits.py`), and the kernels and engines that compute its tensors."""
