import datasets
from lighteval.metrics.metrics import Metrics
from lighteval.tasks.lighteval_task import LightevalTask, LightevalTaskConfig
from lighteval.tasks.requests import Doc


def prompt(line, task_name=None):
    return Doc(task_name=task_name, query=line["question"], choices=[line["answer"]], gold_index=0)


def from_this_folder(task):
    return datasets.load_dataset("json", data_files={"test": f"{task.dataset_config_name}.jsonl"})


LightevalTask.download_dataset_worker = staticmethod(from_this_folder)
TASKS_TABLE = [
    LightevalTaskConfig(
        name=f"sums:{name}", prompt_function=prompt, hf_repo="json", hf_subset=name, metrics=[Metrics.exact_match],
        hf_avail_splits=["test"], evaluation_splits=["test"], generation_size=4,
    )
    for name in ("small", "large")
]  # fmt: skip
