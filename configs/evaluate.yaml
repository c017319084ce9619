# The usual merge before an evaluation. Add the inputs on the command line:
#   materialize --config configs/evaluate.yaml --base BASE --adapter CHECKPOINT --output DIR
max-shard-size: 5GB
