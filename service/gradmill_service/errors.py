"""Failures of HTTP itself, which never cross the queue."""

from gradmill_protocol.wire.errors import GradmillError, Unavailable

MAX_HEADER_BYTES = 2**16


class MethodNotAllowed(GradmillError):
    status = 405
    code = "method_not_allowed"

    def __init__(self, allowed: list[str]) -> None:
        self.allowed = ", ".join(allowed)
        super().__init__(f"This path takes only {self.allowed}.")


class BodyStalled(GradmillError):
    status = 408
    code = "body_stalled"


class HeadersTooLarge(GradmillError):
    status = 431
    code = "headers_too_large"

    def __init__(self) -> None:
        super().__init__(f"The URL and the headers may take {MAX_HEADER_BYTES:,} bytes together.")


class ClientDisconnected(Exception):
    """The caller hung up, so there is nobody to answer."""


def shutting_down(job: str | None = None) -> GradmillError:
    hint = "Resume its `job`, which has the answers so far" if job else "Send the request again"
    error = Unavailable(f"The server is shutting down. {hint}.", code="shutting_down")
    error.job = job
    return error
