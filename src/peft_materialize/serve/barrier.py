"""Holding requests back while a swap runs.

vLLM's own pause is not enough. It lets a request's queued prompts run on the new weights after its first ones ran on
the old, and it clears the two halves of the image cache at different times, between which a new request parts them.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .protocol import KEY_HEADER, STATUS_PATH, SWAP_PATH, UNCOUNTED_HEADER
from .served_names import name_ending
from .traffic import TrafficCounter

_NO_MODEL_NEEDED = ("/tokenize", "/detokenize", STATUS_PATH)
_BROKEN = {"error": "a swap failed midway, and this server holds no usable model", "hint": "restart it"}


class Barrier:
    """Lets requests pass to the model, or makes them wait. It also counts those that the model has answered."""

    def __init__(self) -> None:
        self.key = ""  # of the model behind it
        self.broken = False
        self.answered = 0
        self.answered_by_name: Counter[str] = Counter()  # by the key of the merge whose own name was asked for
        self.traffic = TrafficCounter()
        self._inside = 0
        self._open = asyncio.Event()
        self._empty = asyncio.Event()
        self._open.set()
        self._empty.set()

    @asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        """Wait until no swap runs, and keep any from starting during the block."""
        while not self._open.is_set():
            await self._open.wait()
        self._inside += 1
        self._empty.clear()
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._empty.set()

    @asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        """Hold new requests back, and start the block once those in flight have finished. One caller at a time."""
        self._open.clear()
        try:
            await self._empty.wait()
            yield
        finally:
            self._open.set()


class BarrierMiddleware:
    """Sends each request that depends on the model through the barrier."""

    def __init__(self, app: ASGIApp, barrier: Barrier) -> None:
        self._app = app
        self._barrier = barrier

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif _depends_on_model(scope):
            body, receive = await _whole_body(receive)  # a client that stalls while sending must not hold up a swap
            async with self._barrier.passing():
                await self._answer(scope, receive, self._counting(send, scope, body))
        else:
            await self._answer(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._barrier.broken:
            await JSONResponse(_BROKEN, 503)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _counting(self, send: Send, scope: Scope, body: bytes) -> Send:
        """Wrap `send`, to count the request if the model answers it, and to name the model's key in the answer."""
        barrier = self._barrier
        is_our_own = UNCOUNTED_HEADER.encode() in dict(scope["headers"])
        counts = not is_our_own and not scope["path"].endswith(_NO_MODEL_NEEDED)
        if counts:
            send = barrier.traffic.watch(scope["path"], body, send)

        async def send_with_key(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (KEY_HEADER.encode(), barrier.key.encode())]
                if counts and message["status"] < 300:
                    barrier.answered += 1
                    barrier.answered_by_name[barrier.key] += name_ending(barrier.key).encode() in body
            await send(message)

        return send_with_key


def _depends_on_model(scope: Scope) -> bool:
    if scope["path"].endswith(STATUS_PATH):
        return True
    return scope["method"] == "POST" and not scope["path"].endswith(SWAP_PATH)


async def _whole_body(receive: Receive) -> tuple[bytes, Receive]:
    """Read a request's body. Return it, and a `receive` that gives it to the application again."""
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    body = b"".join(message.get("body", b"") for message in messages)
    messages.reverse()

    async def replay() -> Message:
        return messages.pop() if messages else await receive()

    return body, replay
