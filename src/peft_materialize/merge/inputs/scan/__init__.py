"""The scan: gives each file of a checkpoint one role, and the reason for it. No unknown file is ever used.

Start with `checkpoint.py`.

    checkpoint.py       `scan_adapter`, which goes by names and by trainers' markers
    full_model.py       `scan_full_model`, the same for --model
    surroundings.py     which folders around the weights belong to the checkpoint, such as its run's
    run_facts.py        what the trainers' files say about the model that was trained
    listing.py          the rules that give a file its role
    settle.py           `settle_with_base`, for what only the base can decide
    unknown_tensors.py  what a file of tensors is, if no trainer gives it that name
    tokenizers.py       a tokenizer that lies outside the checkpoint's own folder
    files_read.py       the files that a watching sweep has to keep
"""
