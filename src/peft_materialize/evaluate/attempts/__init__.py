"""Running a request, which gives an attempt. Start with `row_run.py`.

job.py          a row's model, and what is requested of it
reuse.py        today's tasks, and the stored attempts that still hold for them
row_run.py      one job: preparing a row's model, running its evaluations, and freeing the model
evaluation_run.py   one request of that job, from the look-up to its recorded attempt
machine.py, messages.py   what jobs share, and what their failures say
evaluators/     starting a command, or calling a function
models/         a merge as a folder, or in a server
"""
