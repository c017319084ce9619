"""Asking real llama.cpp, through its server.

`llama-completion` prints from a background thread that it does not wait for, so on a busy machine its text is cut.
"""

import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from support.cases import need
from support.runs import until

# One thread, and attention in fp32 as in transformers.
FLAGS = ["-c", "256", "-t", "1", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "--offline"]


class Server:
    def __init__(self, address):
        self.address = address

    def ask(self, method, route, **question):
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(self.address)
            connection.request(method, route, json.dumps(question) if question else None)
            return json.load(connection.getresponse())

    def is_ready(self):
        with suppress(FileNotFoundError, ConnectionError):
            return self.ask("GET", "/health").get("status") == "ok"

    def tokenize(self, text):
        return self.ask("POST", "/tokenize", content=text, add_special=True)["tokens"]

    def greedy(self, prompt, count):
        """The ids and the text of the next tokens."""
        reply = self.ask("POST", "/completion", prompt=prompt, n_predict=count, temperature=0, return_tokens=True)
        assert "error" not in reply, reply
        return reply["tokens"], reply["content"]


def llama_program(name):
    kept = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "peft-materialize-dev", "llama.cpp", "bin")
    return Path(need(shutil.which(name, path=kept), "llama.cpp (run scripts/llama-cpp-env)"))


@contextmanager
def llama_cpp(file):
    program = llama_program("llama-server")
    with tempfile.TemporaryDirectory() as short:  # a socket's path has a length limit
        server = Server(f"{short}/llama.sock")
        with subprocess.Popen([program, "-m", file, "--host", server.address, *FLAGS]) as process:
            try:
                until(lambda: process.poll() is not None or server.is_ready())
                assert process.poll() is None, f"llama.cpp cannot load {file}"
                yield server
            finally:
                process.kill()
