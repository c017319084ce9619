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
    def __init__(self, args: Namespace, state: Any) -> None:
        self.is_alone = (getattr(args, "api_server_count", None) or 1) == 1
        self.open_to = open_to(args)
        self._models = state.openai_serving_models.base_model_paths  # the list that every route looks a name up in
        self._lasting = list(self._models)

    def serve_as(self, name: str) -> None:
        """From now on, a request under the last merge's name is refused."""
        if all(model.name != name for model in self._lasting):
            self._models[:] = [*self._lasting, dataclasses.replace(self._lasting[0], name=name)]

    def namer(self, folder: Path | None, model_config: Any) -> Callable[[str], str]:
        """A function from a merge's key to its name. `folder` is that of `materialize serve`, if it started vLLM."""
        if folder is None and not self.is_alone:  # each would make up its own; and they never swap
            return lambda key: str(self._lasting[0].name)
        if folder is None:
            atexit.register((scratch := ScratchFolder()).remove)
            folder = scratch.path
        tokenizer = _tokenizer_folder(model_config)
        return lambda key: make_name(folder, key, tokenizer)


def open_to(args: Namespace) -> str | None:
    """The address, if other machines can reach it without a key. vLLM listens on all of them unless it is told."""
    has_key = any(args.api_key or [os.environ.get("VLLM_API_KEY")])
    host = args.host or "0.0.0.0"
    return None if has_key or args.uds or is_loopback(host) else host


def _tokenizer_folder(model_config: Any) -> Path:
    if (local := Path(model_config.tokenizer)).exists() or model_config.skip_tokenizer_init:
        return local
    found = transformers.utils.cached_file(
        model_config.tokenizer,
        "tokenizer_config.json",
        revision=model_config.tokenizer_revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found).parent if found else local
