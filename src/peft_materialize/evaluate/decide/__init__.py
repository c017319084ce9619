"""Which checkpoint to ship. Start with `compare.py`, which calls the rest in this order:

columns.py       one metric across the rows, lined up question by question
goals.py         from the names in --target and --guard to metrics
significance.py  the test of one score against another
multiplicity.py  the correction for having picked the best of many
verdict.py       for one metric: the best, the ties, and each checkpoint against the base
guards.py        whether a checkpoint has lost too much on a guard
pick.py          the best on the target, among those that no guard excludes
comparison.py    the result, as words, a table and JSON
"""
