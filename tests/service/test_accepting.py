"""Connections that the server accepts in bulk."""

import asyncio
import socket
from contextlib import ExitStack

import uvicorn
import uvloop
from uvicorn.server import ServerState

from gradmill_service.server import _accepting_in_bulk


def test_those_still_opening_when_the_drain_begins_do_not_hold_it_up():
    async def open_and_drain(listener):
        draining, state = asyncio.Event(), ServerState()
        config = uvicorn.Config(print, ws="none", log_config=None, timeout_keep_alive=60)
        accepting = _accepting_in_bulk(listener, draining)
        first = accepting(config, state, {})
        await first.loop.connect_accepted_socket(lambda: first, listener.accept()[0])
        draining.set()
        listener.close()
        assert state.connections == {first}
        first.shutdown()
        await asyncio.sleep(0.1)
        return state.connections

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        listener.setblocking(False)
        assert not uvloop.run(open_and_drain(listener))
