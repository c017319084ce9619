"""What a swap needs of vLLM's API server: who can reach it, and the names that it answers to."""

import atexit
import dataclasses
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from peft_materialize.common.options.places import is_loopback
from peft_materialize.serve.scratch import ScratchFolder
from peft_materialize.serve.served_names import make_name


class ApiServer:
    """The API server that this process runs. `is_alone` is False if others stand in front of the same engine."""

    def __init__(self, args: Namespace, state: Any) -> None:
        self.is_alone = (getattr(args, "api_server_count", None) or 1) == 1
        self.open_to = open_to(args)
        self._models = state.openai_serving_models.base_model_paths  # the list that every route looks a name up in
        self._own_names = list(self._models)  # which hold for every merge

    def serve_as(self, name: str) -> None:
        """Answer to this merge's name from now on, and no longer to the last one's."""
        if all(model.name != name for model in self._own_names):
            self._models[:] = [*self._own_names, dataclasses.replace(self._own_names[0], name=name)]

    def namer(self, folder: Path | None, model_config: Any) -> Callable[[str], str]:
        """Return a function from a merge's key to its name. `folder` is that of `materialize serve`, if any."""
        if folder is None and not self.is_alone:  # each would make up its own name, and they never swap
            return lambda key: str(self._own_names[0].name)
        if folder is None:
            scratch = ScratchFolder()
            atexit.register(scratch.remove)
            folder = scratch.path
        tokenizer = _tokenizer_folder(model_config)
        return lambda key: make_name(folder, key, tokenizer)


def open_to(args: Namespace) -> str | None:
    """Return the server's address if other machines can reach it without an API key, and otherwise None."""
    has_key = any(args.api_key or [os.environ.get("VLLM_API_KEY")])
    host = args.host or "0.0.0.0"  # vLLM's default
    if has_key or args.uds or is_loopback(host):
        return None
    return host


def _tokenizer_folder(model_config: Any) -> Path:
    """Return the folder of the served tokenizer, which may lie in the Hub's cache."""
    local = Path(model_config.tokenizer)
    if local.exists() or model_config.skip_tokenizer_init:
        return local
    found = transformers.utils.cached_file(
        model_config.tokenizer,
        "tokenizer_config.json",
        revision=model_config.tokenizer_revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found).parent if found else local
