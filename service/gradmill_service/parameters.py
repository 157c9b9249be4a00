"""What a request may say outside its body: how each is described, and how it is read."""

import math
from collections.abc import Sequence
from typing import Any

from gradmill_protocol.wire.errors import InvalidRequest, quoted
from gradmill_service.exchange import Exchange

DEFAULT_ITEMS, MOST_ITEMS = 100, 1000
LONGEST_WAIT_S, LONGEST_IDEMPOTENCY_KEY = 300, 255
_LONGEST_NUMBER = 18

PAGE = (
    {
        "name": "limit",
        "in": "query",
        "description": "Items on the page. A number past the most that it holds counts as that.",
        "schema": {"type": "integer", "minimum": 1, "default": DEFAULT_ITEMS},
    },
    {
        "name": "cursor",
        "in": "query",
        "description": "The `next` of the page before.",
        "schema": {"type": "string"},
    },
)
WAIT = (
    {
        "name": "wait",
        "in": "query",
        "description": f"Seconds to wait for the job to end. More counts as {LONGEST_WAIT_S}.",
        "schema": {"type": "number", "minimum": 0, "default": 0},
    },
)
ONCE = (
    {
        "name": "Idempotency-Key",
        "in": "header",
        "description": "A repeat of the request with the same key changes nothing further.",
        "schema": {"type": "string", "minLength": 1, "maxLength": LONGEST_IDEMPOTENCY_KEY},
    },
)


def read_page(exchange: Exchange, most: int = MOST_ITEMS) -> tuple[int, int | None]:
    """The limit and the cursor."""
    limit, cursor = exchange.parameter("limit", str(DEFAULT_ITEMS)), exchange.parameter("cursor")
    if not (_is_number(limit := limit.removesuffix(".0")) and int(limit)):
        raise InvalidRequest(f"limit is {quoted(limit)}. Send a number of items, as in ?limit=20.")
    if cursor and not _is_number(cursor):
        raise InvalidRequest(f"cursor is {quoted(cursor)}. Send the `next` of the page before.")
    return min(int(limit), most), int(cursor) if cursor else None


def page_of(field: str, items: Sequence[object], following: int | None) -> dict[str, Any]:
    return {field: list(items), "next": None if following is None else str(following)}


def read_wait(exchange: Exchange) -> float:
    text = exchange.parameter("wait", "0")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InvalidRequest(f"wait is {quoted(text)}. Send seconds, as in ?wait=30.")
    return min(seconds, LONGEST_WAIT_S)


def read_key(exchange: Exchange) -> str | None:
    key = exchange.headers.get(b"idempotency-key")
    if key is not None and not 0 < len(key) <= LONGEST_IDEMPOTENCY_KEY:
        raise InvalidRequest(
            f"Idempotency-Key must have 1 to {LONGEST_IDEMPOTENCY_KEY} characters. Use a UUID."
        )
    return None if key is None else key.decode("latin-1")


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= _LONGEST_NUMBER
