"""W3C Trace Context. The service records no spans, so it passes the caller's on unchanged."""

import re

_TRACEPARENT = re.compile(rb"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(rb"[\x20-\x7e]{1,512}")


def trace_context(headers: dict[bytes, bytes]) -> dict[str, str]:
    """The request's trace headers, if they are well formed."""
    parent = headers.get(b"traceparent", b"").strip().lower()
    if not _TRACEPARENT.fullmatch(parent):
        return {}
    context = {"traceparent": parent.decode()}
    if _TRACESTATE.fullmatch(state := headers.get(b"tracestate", b"")):
        context["tracestate"] = state.decode()
    return context
