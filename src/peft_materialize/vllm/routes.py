"""The endpoint plugin. Its routes lie under /v1, which is what vLLM's --api-key guards."""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import msgspec
from starlette.datastructures import State
from starlette.requests import Request
from starlette.responses import Response

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.files.text import parse_object
from peft_materialize.serve.barrier import Barrier, BarrierMiddleware
from peft_materialize.serve.confinement import read_request
from peft_materialize.serve.protocol import (
    ANSWERED_BY_NAME_HEADER,
    ANSWERED_HEADER,
    STATUS_PATH,
    SWAP_PATH,
    TRAFFIC_HEADER,
    TURN_HEADER,
    Served,
    error_answer,
)
from peft_materialize.serve.refusals import Forbidden
from peft_materialize.serve.vllm import NAME
from peft_materialize.serve.vllm.frontend.api_server import ApiServer
from peft_materialize.serve.vllm.frontend.swapper import Swapper
from peft_materialize.serve.vllm.launcher.installation import vllm_package
from peft_materialize.serve.vllm.versions import check_reload_hooks, too_old

_BODY_LIMIT = 1 << 20
_HOOKS = ("collective_rpc", "pause_generation", "resume_generation", "update_weight_version", "is_sleeping")


class Routes:
    """The status route and the swap route. vLLM calls `attach_router` and then `init_state`."""

    name = NAME
    required_tasks = None

    def __init__(self) -> None:
        self._barrier = Barrier()
        self._ready: Swapper | None = None

    def attach_router(self, app: Any) -> None:
        """Add the routes and the barrier to vLLM's application."""
        app.add_middleware(BarrierMiddleware, barrier=self._barrier)
        app.add_api_route(STATUS_PATH, self.status, methods=["GET"])
        app.add_api_route(SWAP_PATH, self.swap, methods=["POST"])
        app.add_exception_handler(MaterializeError, lambda _, error: _json(*error_answer(error)))

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        """Get ready to swap, if the engine has loaded a merge."""
        if engine_client is None or engine_client.vllm_config.load_config.load_format != NAME:
            return
        for hook in _HOOKS:
            if not hasattr(engine_client, hook):
                raise too_old(hook)
        check_reload_hooks(vllm_package())
        first, *_ = await engine_client.collective_rpc("materialize_started_with")
        self._ready = Swapper(engine_client, self._barrier, first, ApiServer(args, state))
        # A swap never changes the tokenizer or the template. --chat-template may name a file, which vLLM then reads.
        template = getattr(args, "chat_template", None)
        if template and os.path.isfile(template):  # noqa: PTH113 (Path's raises on a text as long as a template)
            template = Path(template).read_text()
        self._barrier.traffic.use_tokenizer(engine_client.tokenizer, template)
        await engine_client.update_weight_version(self._barrier.key)
        await self._ready.warm_up()

    @property
    def _swapper(self) -> Swapper:
        if self._ready is None:
            raise MaterializeError(f"this vLLM runs without --load-format {NAME}", "start it with materialize serve")
        return self._ready

    async def status(self) -> Response:
        """Say what is served now."""
        return self._answer(self._swapper.served, self._swapper.turn)

    async def swap(self, request: Request) -> Response:
        """Serve `adapter` merged into the base, a whole `model`, or with `to_base` the base."""
        # A browser names the origin of every POST. Comparing it with the Host would let a rebound name through.
        if "origin" in request.headers:
            raise Forbidden("a web page cannot swap", "use materialize swap, or another program")
        self._swapper.confinement.refuse_if_off()
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _BODY_LIMIT:
                raise MaterializeError("the request is over 1 MB", 'send {"adapter": "PATH"}')
        with os_errors():
            asked = read_request(parse_object(body, "the request"))
        return self._answer(*await self._swapper.swap(asked))

    def _answer(self, served: Served, turn: str) -> Response:
        headers = {TURN_HEADER: turn}
        if self._swapper.server.is_alone:
            headers[ANSWERED_HEADER] = str(self._barrier.answered)
            headers[ANSWERED_BY_NAME_HEADER] = str(self._barrier.answered_by_name[served.key])
            headers[TRAFFIC_HEADER] = msgspec.json.encode(self._barrier.traffic.snapshot()).decode()
        return _json(served, headers=headers)


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(msgspec.to_builtins(value)), status, headers, "application/json")
