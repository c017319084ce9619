"""Computes the bytes of one planned tensor: read it, edit it in fp32, and round it once.

Start with `kernel.py`, which chooses the code for each tensor. Tensors are processed in tiles, which are runs of whole
rows that fit the CPU's cache.

    plain_lora.py                        the usual case, one LoRA on 16-bit weights, with the formula as its reference
    jit.py, jit_lora.py, jit_decode.py   the machine code that it runs, which needs no torch
    tiles.py, steps.py, combining.py     every other case, in torch
    fp8.py, fp8_scales.py                an output in FP8
    plain_fp8.py, jit_fp8.py             its usual case, without torch
    measure.py, thresholds.py            how much of a change survives rounding
    auto_rounding.py, gains.py, stochastic.py   keeping a change that rounding to nearest would lose
    peeking.py                           a few merged values, without computing the rest
    devices.py, precision.py             torch's device and precision settings
"""
