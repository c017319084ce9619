"""Reads quantized checkpoints as floats. A "code" is the small integer or float that is stored for one weight.

Start with `formats.py`, whose `dequantized` replaces each quantized layer's tensors with one source of floats.

    settings.py                           finds and edits a model's `quantization_config`
    interface.py                          what each format's module provides
    awq.py, gptq.py, fp8.py, …            one module for each format
    dequantized.py, codes.py, scaled.py   the arithmetic that the formats share
    on_load.py                            the rounding that bitsandbytes applies to a float base, as in QLoRA
"""
