"""The entry point that each process of vLLM calls, whether or not it wants us. It must stay cheap, and never fail."""

from contextlib import suppress

# Of the load format, and of both entry points.
NAME = "materialize"


def register() -> None:
    with suppress(ImportError):  # a vLLM without the hook, which then says that it lacks the format
        from vllm.model_executor.model_loader import register_model_loader

        from .loader import MaterializeLoader

        register_model_loader(NAME)(MaterializeLoader)
