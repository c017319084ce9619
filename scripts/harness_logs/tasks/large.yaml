include: small.yaml
task: large
dataset_kwargs: {data_files: {test: large.jsonl}}
