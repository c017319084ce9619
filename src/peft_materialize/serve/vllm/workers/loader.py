"""`--load-format materialize`. Every process of any vLLM imports this module, so the work is imported on use."""

import copy
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader


class MaterializeLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's usual loader, which takes its tensors from a merge and not from files."""

    def __init__(self, load_config: Any) -> None:
        self._settings = load_config.model_loader_extra_config
        self._tensors: Iterator[tuple[str, Any]] | None = None
        # The parent refuses settings that it does not know. It still reads draft models and secondary weights.
        usual = copy.copy(load_config)
        usual.load_format = "auto"
        usual.model_loader_extra_config = {}
        super().__init__(usual)

    def download_model(self, model_config: Any) -> None:
        """Do nothing, since opening the merge downloads its inputs."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        """Fill a new model with the merge."""
        from .first_load import load_first

        def load(tensors: Iterator[tuple[str, Any]] | None) -> None:
            self._tensors = tensors
            DefaultModelLoader.load_weights(self, model, model_config)

        load_first(self._settings, model, model_config, load)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        """Yield the tensors to load. vLLM's `reload_weights` calls this too, as after a sleep that discarded them."""
        from .first_load import held_tensors

        tensors = self._tensors or held_tensors(model)
        if tensors is None:
            yield from super().get_all_weights(model_config, model)
            return
        yield from tensors
        for source in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(source)
