"""Talking to a running server."""

import http.client
import ipaddress
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from typing import Any

import msgspec

from ..errors import EnvironmentFailure, MaterializeError
from ..options.parsers import parse_text
from .protocol import ANSWERED_HEADER, ERRORS, STATUS_PATH, SWAP_PATH, TURN_HEADER, Served
from .refusals import Unreachable

# Any request may wait behind a swap, which itself waits for the longest generation in flight.
_TIMEOUT_SECONDS = 3600


def parse_url(value: Any, flag: str) -> str:
    """As an OpenAI client takes it, with /v1 at its end."""
    text = parse_text(value, flag).strip().rstrip("/")
    with suppress(ValueError):
        parts = urllib.parse.urlsplit(text)
        is_plain = text.isascii() and text.isprintable() and not set(" ?#") & set(text) and "@" not in parts.netloc
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return text.removesuffix("/v1") + "/v1"
    raise MaterializeError(f"{flag} is not the URL of a server", "give one like http://127.0.0.1:8000/v1")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@dataclass(frozen=True)
class Status:
    served: Served
    turn: str
    answered: int


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url, self.api_key = url, (api_key or os.environ.get("VLLM_API_KEY", "")).strip()
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise MaterializeError("VLLM_API_KEY is not valid", "set it to the key that the server was started with")
        is_here = is_loopback(urllib.parse.urlsplit(url).hostname or "")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_here else None))

    def status(self) -> Status:
        return self._status(*self.call(STATUS_PATH))

    def swap(self, request: dict[str, Any]) -> Status:
        return self._status(*self.call(SWAP_PATH, request))

    def models(self) -> list[dict[str, Any]]:
        """The names of the served model. vLLM's own LoRA adapters have a parent, and are left out."""
        listed = self.call("/v1/models")[0].get("data")
        if not isinstance(listed, list) or not (own := [model for model in listed if not model.get("parent")]):
            raise self._not_vllm()
        return own

    def _status(self, answer: dict[str, Any], headers: Message) -> Status:
        try:
            return Status(msgspec.convert(answer, Served), headers[TURN_HEADER], int(headers[ANSWERED_HEADER]))
        except (TypeError, ValueError):
            raise self._not_vllm() from None

    def call(self, path: str, body: dict[str, Any] | None = None) -> tuple[dict[str, Any], Message]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url.removesuffix("/v1") + path, data, {"Content-Type": "application/json"}
        )
        if self.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        try:
            try:
                with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                    answer, headers = _object(response.read()), response.headers
            except urllib.error.HTTPError as error:
                with error:
                    raise self._refusal(error.code, _object(error.read()), path) from None
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(
                f"no server answers at {self.url}: {getattr(error, 'reason', error)}",
                "check the URL, and that the server has finished starting",
            ) from None
        if not answer:
            raise self._not_vllm()
        return answer, headers

    def _refusal(self, status: int, answer: dict[str, Any], path: str) -> MaterializeError:
        if known := ERRORS.get(str(answer.get("kind"))):
            return known[0](str(answer.get("error")), answer.get("hint"))
        if status == 401:
            cause = "does not accept VLLM_API_KEY" if self.api_key else "needs an API key"
            return MaterializeError(f"{self.url} {cause}", "set VLLM_API_KEY to the server's --api-key")
        if status in (404, 405, 501) and path.startswith(STATUS_PATH):
            return MaterializeError(f"{self.url} lacks the routes of materialize", "start it with materialize serve")
        error = answer.get("error")
        cause = (error.get("message") if isinstance(error, dict) else error) or "no cause given"
        kind = Unreachable if status == 503 else EnvironmentFailure if status >= 500 else MaterializeError
        return kind(f"{self.url} answered HTTP {status}: {cause}", "check the URL, and see the server's log")

    def _not_vllm(self) -> MaterializeError:
        return MaterializeError(f"{self.url} does not answer as vLLM does", "check the URL")


def _object(data: bytes) -> dict[str, Any]:
    """Empty for anything else, such as a proxy's page."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data), dict):
            return value
    return {}
