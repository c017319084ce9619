"""`--quantize`, which turns the plan of a float model into the plan of a quantized one. Start with `step.py`."""
