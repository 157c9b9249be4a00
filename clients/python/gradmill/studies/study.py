"""What `client.study` returns."""

from collections.abc import Awaitable, Callable
from typing import Any

from gradmill.flows import Flow
from gradmill.methods import awaiting, blocking
from gradmill.studies import calls, maximizing
from gradmill.studies.calls import StudySession


class NamedStudy:
    def __init__(self, session: StudySession) -> None:
        self.session = session
        self.name = session.summary.name
        self.sizes = session.summary.sizes
        self.deterministic = session.summary.deterministic
        self.ordered = session.summary.ordered

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Study(NamedStudy):
    """The evaluations of one reward function, which the server keeps until they are deleted."""

    def __init__(self, session: StudySession, execute: Callable[[Flow[Any]], Any]) -> None:
        super().__init__(session)
        self.execute = execute

    suggest = blocking(calls.suggest)
    add = blocking(calls.add)
    release = blocking(calls.release)
    best = blocking(calls.best)
    describe = blocking(calls.describe)
    rows = blocking(calls.rows)
    delete = blocking(calls.delete)
    maximize = blocking(maximizing.maximize)


class AsyncStudy(NamedStudy):
    """`Study` for asyncio. The function of `maximize` may be async; any other runs on a thread."""

    def __init__(
        self, session: StudySession, execute: Callable[[Flow[Any]], Awaitable[Any]]
    ) -> None:
        super().__init__(session._replace(awaits=True))
        self.execute = execute

    suggest = awaiting(calls.suggest)
    add = awaiting(calls.add)
    release = awaiting(calls.release)
    best = awaiting(calls.best)
    describe = awaiting(calls.describe)
    rows = awaiting(calls.rows)
    delete = awaiting(calls.delete)
    maximize = awaiting(maximizing.maximize)
