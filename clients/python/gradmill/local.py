"""The session of `Client.local()`, whose requests stay in this process."""

from collections.abc import Callable
from typing import Any

import httpx

from gradmill.errors import GradmillError, from_problem
from gradmill.session import Request, Result, Runtime, Session
from gradmill_protocol.wire import errors as refusals
from gradmill_protocol.wire.encoding import MSGPACK, decode
from gradmill_protocol.wire.replies import Problem


class LocalSession(Session):
    """Requests and replies are encoded all the same, so that their types are a server's."""

    def __init__(self, runtime: Callable[[httpx.URL, None], Runtime]) -> None:
        try:
            from gradmill_worker.local import LocalServer
        except ModuleNotFoundError as error:
            raise GradmillError(
                f"Client.local() needs {error.name}, which is not installed. "
                "In a checkout of Gradmill, run: pip install '.[worker]'",
                "missing_extra",
            ) from error
        super().__init__(url := httpx.URL("local:"), "", 0, runtime(url, None))
        self._server = LocalServer()

    async def _send(self, request: Request, read: Callable[[Any], Result]) -> Result:
        method, path, body = request.method, request.path, request.body or b""
        try:
            reply = await self.runtime.offload(self._server.respond, method, path, body)
        except refusals.GradmillError as refusal:
            raise from_problem(Problem(**refusal.to_problem())) from None
        return read(decode(reply, MSGPACK))
