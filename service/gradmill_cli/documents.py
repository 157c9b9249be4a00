"""Request files in, text and exports out, and the client that goes between."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from gradmill import Client, GradmillError, Unauthorized
from gradmill_protocol.wire.encoding import JSON, encode
from gradmill_protocol.wire.errors import Failure, quoted
from gradmill_protocol.wire.fields import ModelT, parse

_SEPARATORS = {"": ",", ".csv": ",", ".txt": ",", ".tsv": "\t", ".json": None}
_EXAMPLE = '{"logits": [0, 1, 0.5], "reward": {"table": [1, 2, 3]}}'


def read_bytes(file: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise Failure(f"Cannot read {file}: {error.strerror}.") from None


def read_request(file: str, model: type[ModelT]) -> dict[str, Any]:
    """The document as written. This checks its fields, and the server its tensors and limits."""
    name = "Standard input" if file == "-" else file
    data, packed = read_bytes(file), file.lower().endswith(".msgpack")
    try:
        # Given bytes, json also reads a byte-order mark and the UTF-16 that PowerShell writes.
        document = (
            msgspec.msgpack.decode(data) if packed else json.loads(data, object_pairs_hook=_object)
        )
    except UnicodeError as error:
        raise Failure(f"{name} is not Unicode text ({error}). Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 12]
        found = f"found {quoted(rest)}" if rest else "the text ends"
        raise Failure(
            f"{name} is not valid JSON. {error.msg}: {found} at line {error.lineno}, column "
            f"{error.colno}."
        ) from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Failure(f"{name} is not valid {'msgpack' if packed else 'JSON'}: {error}.") from None
    if not isinstance(document, dict):
        raise Failure(f"{name} must hold one request, such as {_EXAMPLE}.")
    parse(model, document)
    return document


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quoted(key)} is repeated")
    return fields


@contextmanager
def connect(url: str | None) -> Iterator[Client]:
    try:
        # A person is waiting, so a server that is down is reported in seconds.
        with Client(url, retries=2) as client:
            yield client
    except Unauthorized as error:
        raise Failure(f"{error.detail} This command sends GRADMILL_API_KEY.") from None
    except GradmillError as error:
        raise Failure(f"{error.detail} [{error.code}]") from None


def separator_of(file: str) -> str | None:
    """None for JSON."""
    if (ending := Path(file).suffix.lower()) not in _SEPARATORS:
        raise Failure(f"{file}: rows go in a file that ends in .csv, .tsv or .json, not {ending}.")
    return _SEPARATORS[ending]


def write_text(file: str, text: str) -> None:
    if file == "-":
        return print(text, end="")
    # Excel reads UTF-8 only after a byte-order mark, which other programs would rather not see.
    encoding = "utf-8" if text.isascii() or separator_of(file) is None else "utf-8-sig"
    try:
        Path(file).write_text(text, encoding, newline="")
    except OSError as error:
        raise Failure(f"Cannot write {file}: {error.strerror}.") from None


def aligned(rows: Sequence[Sequence[str]], names: int) -> str:
    """A table of figures, in which the column at `names` holds text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if at == names else '>'}{width}" for at, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, cells, formats)).rstrip() for cells in rows)


def as_json(value: Any, indent: str = "") -> str:
    """One field to a line, and each tensor on the line of its field."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {as_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + as_json(item, inner) for item in value) + f"\n{indent}]"
    return encode(value, JSON).decode()
