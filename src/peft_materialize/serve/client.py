"""Talking to a running server."""

import json
import os
import urllib.parse
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.options.parsers import parse_text
from peft_materialize.common.options.places import is_loopback

from .protocol import (
    ANSWERED_BY_NAME_HEADER,
    ANSWERED_HEADER,
    STATUS_PATH,
    SWAP_PATH,
    TRAFFIC_HEADER,
    TURN_HEADER,
    UNCOUNTED_HEADER,
    Served,
    error_from,
)
from .refusals import Unreachable
from .traffic import Traffic

# Any request may wait behind a swap, which itself waits for the longest generation in flight.
_TIMEOUT_SECONDS = 3600
_CONNECT_SECONDS = 60
_COUNTS = (ANSWERED_HEADER, ANSWERED_BY_NAME_HEADER)


def parse_url(value: Any, flag: str) -> str:
    """Parse a server's URL into the form that an OpenAI client takes, with /v1 at its end."""
    text = parse_text(value, flag).strip().rstrip("/")
    with suppress(ValueError):
        parts = urllib.parse.urlsplit(text)
        is_plain = text.isascii() and text.isprintable() and not set(" ?#") & set(text) and "@" not in parts.netloc
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return text.removesuffix("/v1") + "/v1"
    raise MaterializeError(f"{flag} is not the URL of a server", "give one like http://127.0.0.1:8000/v1")


@dataclass(frozen=True)
class Status:
    """What a server holds now, and what it has answered. The counts are None if it has several API servers."""

    served: Served
    turn: str  # new after each swap and each start
    answered: int | None
    answered_by_name: int | None
    traffic: Traffic | None = None


class Client:
    """A client of vLLM's routes and of ours. Its requests are not counted as an evaluation's."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url
        self.api_key = (api_key or os.environ.get("VLLM_API_KEY", "")).strip()
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise MaterializeError("VLLM_API_KEY is not valid", "set it to the key that the server was started with")

    def status(self) -> Status:
        """Ask what the server holds."""
        return self._status(*self.call(STATUS_PATH))

    def swap(self, request: dict[str, Any]) -> Status:
        """Ask the server to swap, and wait until it has. `confinement.request_for` makes the request."""
        return self._status(*self.call(SWAP_PATH, request))

    def models(self) -> list[dict[str, Any]]:
        """Return vLLM's entry for each name of the served model. Its own LoRA adapters are left out."""
        answer, _ = self.call("/v1/models")
        listed = answer.get("data")
        if not isinstance(listed, list):
            raise self._not_vllm()
        own = [model for model in listed if not model.get("parent")]
        if not own:
            raise self._not_vllm()
        return own

    def _status(self, answer: dict[str, Any], headers: Mapping[str, str]) -> Status:
        try:
            counts = [int(headers[name]) if name in headers else None for name in _COUNTS]
            traffic = msgspec.json.decode(headers.get(TRAFFIC_HEADER, "null"), type=Traffic | None)
            answered, answered_by_name = counts
            return Status(msgspec.convert(answer, Served), headers[TURN_HEADER], answered, answered_by_name, traffic)
        except (KeyError, ValueError):
            raise MaterializeError(
                f"{self.url} does not answer as this release of materialize serve does",
                "check the URL, and start the server with this release",
            ) from None

    def call(self, path: str, body: dict[str, Any] | None = None) -> tuple[dict[str, Any], Mapping[str, str]]:
        """POST the body, or GET if there is none. Return the answer's JSON object and its headers."""
        import ssl

        import httpx  # slow to import, and most commands that import this module only parse a URL

        address = urllib.parse.urlsplit(self.url)
        headers = {"Content-Type": "application/json", UNCOUNTED_HEADER: "1"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        try:
            response = httpx.request(
                "GET" if body is None else "POST",
                self.url.removesuffix("/v1") + path,
                content=None if body is None else json.dumps(body),  # in ASCII, as a path may not be UTF-8
                headers=headers,
                timeout=httpx.Timeout(_TIMEOUT_SECONDS, connect=_CONNECT_SECONDS),
                trust_env=not is_loopback(address.hostname or ""),  # a proxy cannot reach this machine's loopback
                verify=address.scheme == "https" and ssl.create_default_context(),  # the system's certificates
            )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unreachable(
                f"no server answers at {self.url}: {error}", "check the URL, and that the server has finished starting"
            ) from None
        answer = _json_object(response.content)
        if not response.is_success:
            raise self._refusal(response.status_code, answer, path)
        if not answer:
            raise self._not_vllm()
        return answer, response.headers

    def _refusal(self, status: int, answer: dict[str, Any], path: str) -> MaterializeError:
        """Return the error for an answer that is no success."""
        ours = error_from(answer)
        if ours:
            return ours
        if status == 401:
            cause = "does not accept VLLM_API_KEY" if self.api_key else "needs an API key"
            return MaterializeError(f"{self.url} {cause}", "set VLLM_API_KEY to the server's --api-key")
        if status in (404, 405, 501) and path.startswith(STATUS_PATH):
            return MaterializeError(f"{self.url} lacks the routes of materialize", "start it with materialize serve")
        error = answer.get("error")
        if isinstance(error, dict):
            error = error.get("message")
        message = f"{self.url} answered HTTP {status}: {error or 'no cause given'}"
        hint = "check the URL, and see the server's log"
        if status == 503:
            return Unreachable(message, hint)
        if status >= 500:
            return EnvironmentFailure(message, hint)
        return MaterializeError(message, hint)

    def _not_vllm(self) -> MaterializeError:
        return MaterializeError(f"{self.url} does not answer as vLLM does", "check the URL")


def _json_object(data: bytes) -> dict[str, Any]:
    """Parse a JSON object. The result is empty for anything else, such as a proxy's page."""
    with suppress(ValueError, RecursionError):
        value = json.loads(data)
        if isinstance(value, dict):
            return value
    return {}
