"""Ctrl-C, put off until a moment when no row can be lost."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    """Inside this context, a first Ctrl-C is raised only while `allowed`. A second never waits."""

    def __init__(self, *, defer: bool) -> None:
        self._deferring = defer
        self._deferred = False
        self._installed = False

    def __enter__(self) -> "Interrupts":
        # A program that handles the signal itself keeps its handler.
        if (
            self._deferring
            and threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            signal.signal(signal.SIGINT, self._handle)
            self._installed = True
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._deferred and error_type is None:
            raise KeyboardInterrupt

    @contextmanager
    def allowed(self) -> Iterator[None]:
        if self._deferred:
            raise KeyboardInterrupt
        self._deferring = False
        yield
        self._deferring = True

    def _handle(self, *_: object) -> None:
        if self._deferred or not self._deferring:
            raise KeyboardInterrupt
        self._deferred = True
