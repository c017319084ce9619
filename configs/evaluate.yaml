# The usual merge before an evaluation. Add the inputs on the command line:
#   materialize --config configs/evaluate.yaml --base BASE --adapter CHECKPOINT --output DIR
max-shard-size: 5GB
min-delta-kept: 0.5  # fail if rounding loses most of the training
