"""The parts of serving that are particular to vLLM, grouped by the process that they run in."""

# The public name of the class, as vLLM takes it for `worker_extension_cls`.
WORKER_EXTENSION = "peft_materialize.vllm.WorkerExtension"

# The name of our plugin, of its routes and of its `--load-format`.
NAME = "materialize"
