"""Describes each output tensor as data, and computes it. Read the parts in this order:

plan.py, edits.py   a `Plan`: for each output tensor, its source and the edits to apply
engines/            turn an adapter into those edits
kernels/            do the arithmetic, and round the result
"""
