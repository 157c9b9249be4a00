"""The two clients. They share their calls, and differ in their runtime."""

from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

import httpx

from gradmill import asks as ask_calls
from gradmill import calls
from gradmill.fields import StudyFields
from gradmill.local import LocalSession
from gradmill.methods import Call
from gradmill.runtimes import Blocking, Transport
from gradmill.session import Runtime, Session, read_url

if TYPE_CHECKING:
    from gradmill.studies.study import AsyncStudy, Study


class _BaseClient(Generic[Transport]):
    _runtime: Any

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retries: int = 8,
        transport: Transport | None = None,
    ) -> None:
        base = read_url(url)
        self.session = Session(base, api_key, retries, self._runtime(base, transport))

    @classmethod
    def local(cls) -> Self:
        """A client that computes in this process, with no server. It needs the `worker` extra."""
        client = cls.__new__(cls)
        client.session = LocalSession(cls._runtime)
        return client

    estimate = Call(calls.estimate)
    ask = Call(ask_calls.ask)
    tell = Call(ask_calls.tell)
    asks = Call(ask_calls.list_asks)
    delete_ask = Call(ask_calls.delete_ask)
    rollouts = Call(calls.rollouts)
    ppo = Call(calls.ppo)
    compare = Call(calls.compare)
    estimators = Call(calls.estimators)
    callback_secret = Call(calls.callback_secret)
    ready = Call(calls.ready)
    send = Call(calls.send)
    submit = Call(calls.submit)
    job = Call(calls.look)
    wait = Call(calls.wait)
    cancel = Call(calls.cancel)
    resume = Call(calls.resume)
    submit_compare = Call(calls.submit_compare)
    wait_compare = Call(calls.wait_compare)
    jobs = Call(calls.list_jobs)
    studies = Call(calls.studies)
    runs = Call(calls.runs)
    run = Call(calls.run)
    run_steps = Call(calls.run_steps)
    delete_run = Call(calls.delete_run)


class Client(_BaseClient[httpx.BaseTransport]):
    """Calls a Gradmill server. Threads may share one, and a forked process may keep using it.

    `url` and `api_key` default to GRADMILL_URL and GRADMILL_API_KEY. A request that is safe to
    repeat is sent again up to `retries` times, which by default spans about 25 seconds.
    `transport` replaces httpx's own, for TLS settings or a test.
    """

    _runtime = Blocking

    def study(self, name: str, **definition: Unpack[StudyFields]) -> "Study":
        """Open a study. With a definition, it is created if need be."""
        from gradmill.studies.calls import open_study
        from gradmill.studies.study import Study

        return Study(self.session.runtime.run(open_study(self.session, name, definition)))

    def close(self) -> None:
        self.session.runtime.run(self.session.runtime.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient[httpx.AsyncBaseTransport]):
    """`Client` for asyncio. A reward function may be async; any other runs on the event loop."""

    awaits = True

    @staticmethod
    def _runtime(url: httpx.URL, transport: httpx.AsyncBaseTransport | None) -> Runtime:
        from gradmill.awaiting import Awaiting

        return Awaiting(url, transport)

    async def study(self, name: str, **definition: Unpack[StudyFields]) -> "AsyncStudy":
        """Open a study. With a definition, it is created if need be."""
        from gradmill.studies.calls import open_study
        from gradmill.studies.study import AsyncStudy

        return AsyncStudy(await open_study(self.session, name, definition))

    async def close(self) -> None:
        await self.session.runtime.close()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
