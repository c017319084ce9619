"""From scanned inputs to a plan.

resolve.py          scanned checkpoints and options -> a spec
spec.py             the frozen spec, which is the planner's only input and what the key hashes
adapter_plan.py     the planner for adapters. combine_plan.py and full_model_plan.py are the others
operation.py        a spec with its plan, its findings and its manifest, as the pipeline drives it
audits/, record/    functions from facts to findings
quantize/, blend/   --quantize, and the blend of two models
"""
