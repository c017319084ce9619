"""What to evaluate next, and where. Start with `dispatcher.py`.

plain.py, race.py   pure functions from what has been scored to the next requests
race_plans.py       a race's rounds, from the measured costs
row_models.py       from checkpoints to rows, all at once or as --watch finds them
dispatcher.py       the loop that turns requests into jobs
claims.py           sharing the rows with other sweeps
executors/          running jobs on this machine, or on Ray
"""
