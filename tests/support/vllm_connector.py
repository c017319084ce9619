"""Runs in vLLM: its own example of a KV connector, which keeps entries in a folder, with the reset that it lacks."""

import shutil

from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


class ForgettingConnector(ExampleConnector):
    def reset_cache(self):
        shutil.rmtree(self._storage_path, ignore_errors=True)
        return True
