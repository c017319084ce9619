"""What scores depend on besides the model, and how it is read. Start with `task.py`.

task.py              an evaluation's command and settings, and how two of them differ
named_paths.py       which words of a command, or values of a YAML file, may name a local path
function_inputs.py   the code and the data of a Python function
reader.py            reading those files into a snapshot
snapshots.py         storing snapshots, and comparing two
own_output.py        telling a command's own logs from the user's edits
"""
