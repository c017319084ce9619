task: letters
dataset_path: json
dataset_kwargs: {data_files: {test: tasks/letters.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: " {{answer}}"
generation_kwargs: {until: ["\n"], max_gen_toks: 1}
metric_list: [{metric: exact_match}]
