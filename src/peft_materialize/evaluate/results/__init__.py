"""A results folder: what a sweep stores, and how it is read back. Start with `attempts.py`, and then `rows.py`.

attempts.py     the record of each attempt, which is written once
folders.py      where each attempt's files lie
changes.py      whether an attempt's task is still today's
rows.py         the rows and their statuses, computed from the attempts
migrations.py   the results of earlier releases, as attempts
outcome.py, table.py, memory.py   outcome.json, sweep.csv and sweep.json, and the goals that the folder remembers
store.py, scores.py               the scores and samples in an attempt's files
"""
