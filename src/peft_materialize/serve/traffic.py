"""Counts of what a harness asks the server and gets back: how its prompts begin, and how the answers end.

A model that was trained with a BOS token scores far worse without one, and a harness that sends token ids decides for
itself whether to add it. Only counts are kept, and never a prompt or an answer.
"""

import copy
import json
import re
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

from msgspec import Struct, structs

from peft_materialize.common.findings import Finding, finding

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]

_HEAD_TOKENS = 16  # of a prompt: enough to see its BOS and the opening of a chat template
_OPENING_CHARACTERS = 12
_MARKER = "\u2063content\u2063"
_STREAMED_FINISH = re.compile(rb'"finish_reason": ?"(\w+)"')


class Traffic(Struct, kw_only=True):
    """Counts since the server started. `since` gives those of one evaluation."""

    prompts: int = 0
    without_bos: int = 0
    bos_twice: int = 0
    # Prompts with no BOS that are only scored, and are as long as any other: the later windows of a long text.
    windows: int = 0
    answers: int = 0
    empty: int = 0
    cut_off: int = 0
    token_limit: int | None = None  # that of the latest answer that was cut off, if its request gave one

    def since(self, earlier: "Traffic") -> "Traffic":
        """Return the counts of the requests that came after `earlier` was taken."""
        names = [name for name in self.__struct_fields__ if name != "token_limit"]
        counts = {name: getattr(self, name) - getattr(earlier, name) for name in names}
        return Traffic(**counts, token_limit=self.token_limit if counts["cut_off"] else None)

    def findings(self) -> list[Finding]:
        """Return what the prompts show to be wrong with the evaluation."""
        findings = []
        if self.without_bos or 0 < self.windows == self.prompts:
            count = self.without_bos + self.windows
            message = f"{count} of {self.prompts} prompts lacked the BOS token that this model's prompts begin with"
            findings.append(finding("bos-missing", message))
        elif self.windows:
            message = f"{self.windows} of {self.prompts} prompts were cut from the left, and lost their BOS token"
            findings.append(finding("prompts-cut", message))
        if self.bos_twice:
            findings.append(
                finding("bos-twice", f"{self.bos_twice} of {self.prompts} prompts began with two BOS tokens")
            )
        return findings


class _BosRule:
    """How many BOS tokens the model's own tokenizer and chat template put at the start of a prompt."""

    def __init__(self, tokenizer: Any, chat_template: str | None) -> None:
        self._tokenizer = tokenizer
        self._bos: str = tokenizer.bos_token
        plain_ids = tokenizer.encode("a", add_special_tokens=False)
        has_added = tokenizer.encode("a", add_special_tokens=True)[: len(plain_ids)] != plain_ids
        self.by_tokenizer = int(has_added and tokenizer.encode("a")[0] == tokenizer.bos_token_id)
        self.by_template = 0
        self._openings: set[str] = set()  # what a chat prompt starts with, after any BOS
        for roles in (["user"], ["system", "user"]):
            messages = [{"role": role, "content": _MARKER} for role in roles]
            with suppress(Exception):  # there may be no template, and one may raise anything on a system message
                text = tokenizer.apply_chat_template(messages, tokenize=False, chat_template=chat_template)
                self.by_template, rest = self._split(text)
                self._openings.add(rest.partition(_MARKER)[0].strip()[:_OPENING_CHARACTERS])
        self._openings.discard("")

    def _split(self, text: str) -> tuple[int, str]:
        """Return the number of BOS tokens that the text starts with, and the rest of it."""
        count = 0
        text = text.lstrip()
        while text.startswith(self._bos):
            text = text.removeprefix(self._bos).lstrip()
            count += 1
        return count, text

    def excess(self, prompt: str | list[int], adds_special_tokens: bool) -> int:
        """Return -1 if the model gets this prompt without a BOS that it needs, 1 if with one too many, and else 0."""
        if isinstance(prompt, str):
            count, rest = self._split(prompt[:256])
            count += self.by_tokenizer if adds_special_tokens else 0
        else:
            count, rest = self._split(self._tokenizer.decode(prompt[:_HEAD_TOKENS], skip_special_tokens=False))
        is_chat = rest.startswith(tuple(self._openings))
        if count < (self.by_template if is_chat else self.by_tokenizer):
            return -1
        most = max(self.by_tokenizer, self.by_template)
        return int(0 < most < count)


class TrafficCounter:
    """Watches the completion and chat routes of one API server."""

    def __init__(self) -> None:
        self._traffic = Traffic()
        self._rule: _BosRule | None = None
        self._longest_scored = 0

    def use_tokenizer(self, tokenizer: Any, chat_template: str | None = None) -> None:
        """Judge prompts by this tokenizer. `chat_template` is one that the server was given in place of its own."""
        has_bos = isinstance(getattr(tokenizer, "bos_token", None), str) and tokenizer.bos_token
        # vLLM's threads change their tokenizer's truncation, which fails while another thread is using it.
        self._rule = _BosRule(copy.deepcopy(tokenizer), chat_template) if has_bos else None

    def snapshot(self) -> Traffic:
        """Return the counts so far. A sweep takes one before each evaluation, whose windows may have another length."""
        self._longest_scored = 0
        return structs.replace(self._traffic)

    def watch(self, path: str, body: bytes, send: Send) -> Send:
        """Wrap an ASGI `send`, so that the request is counted if the server answers it."""
        request = _json_object(body) if path.endswith("/completions") else {}
        if not request:
            return send
        is_answered = False
        chunks: list[bytes] = []

        async def send_and_count(message: Message) -> None:
            nonlocal is_answered
            if message["type"] == "http.response.start" and message["status"] == 200:
                is_answered = True
                self._count_prompts(request)
            elif message["type"] == "http.response.body" and is_answered and not _is_only_scored(request):
                if request.get("stream"):
                    for reason in _STREAMED_FINISH.findall(message.get("body", b"")):
                        self._count_answer(request, reason.decode(), is_empty=False)
                else:
                    chunks.append(message.get("body", b""))
                    if not message.get("more_body"):
                        self._count_choices(request, _json_object(b"".join(chunks)))
            await send(message)

        return send_and_count

    def _count_prompts(self, request: dict[str, Any]) -> None:
        rule, traffic = self._rule, self._traffic
        if "messages" in request:  # the server applies the template, and adds no special token unless it is asked to
            traffic.prompts += 1
            if rule and request.get("add_special_tokens") and rule.by_tokenizer and rule.by_template:
                traffic.bos_twice += 1
            return
        for prompt in _prompts_of(request):
            traffic.prompts += 1
            excess = rule.excess(prompt, request.get("add_special_tokens", True)) if rule else 0
            may_be_window = _is_only_scored(request) and not isinstance(prompt, str)
            if may_be_window:
                self._longest_scored = max(self._longest_scored, len(prompt))
            if excess > 0:
                traffic.bos_twice += 1
            elif excess < 0 and may_be_window and len(prompt) == self._longest_scored:
                traffic.windows += 1
            elif excess < 0:
                traffic.without_bos += 1

    def _count_choices(self, request: dict[str, Any], response: dict[str, Any]) -> None:
        for choice in response.get("choices") or ():
            message = choice.get("message") or {}
            text = choice.get("text") or message.get("content") or ""
            is_empty = not text.strip() and not message.get("tool_calls")
            self._count_answer(request, choice.get("finish_reason"), is_empty)

    def _count_answer(self, request: dict[str, Any], finish_reason: str | None, is_empty: bool) -> None:
        self._traffic.answers += 1
        self._traffic.empty += is_empty
        if finish_reason == "length":
            limit = request.get("max_completion_tokens") or request.get("max_tokens")
            self._traffic.cut_off += 1
            self._traffic.token_limit = limit if isinstance(limit, int) else None


def _json_object(data: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):  # the server gives its own error for these
        content = json.loads(data)
        if isinstance(content, dict):
            return content
    return {}


def _is_only_scored(request: dict[str, Any]) -> bool:
    """Whether the harness wants the prompt's log-probabilities, and no answer."""
    wants_logprobs = request.get("echo") or request.get("prompt_logprobs") is not None
    return bool(wants_logprobs) and request.get("max_tokens") in (0, 1)


def _prompts_of(request: dict[str, Any]) -> list[str | list[int]]:
    """The API takes a text, a list of token ids, or a list of either."""
    prompt = request.get("prompt")
    if not prompt:
        return []
    if isinstance(prompt, str) or isinstance(prompt[0], int):
        return [prompt]
    return list(prompt)
