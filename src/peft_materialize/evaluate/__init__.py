"""A run's checkpoints in, one pick out. Start with `sweep.py`.

runs/         finding the checkpoints of a run, and watching for new ones
inputs/       what scores depend on besides the model
attempts/     running one evaluation on one model
scheduling/   what to evaluate next, and where
harnesses/    all that we know of each evaluation harness
results/      the results folder, and the scores in it
decide/       statistical tests, guards and the pick
reports/      HTML pages
ship/         the pick as a model folder, with its evidence
"""
