"""A study's rows as CSV: written for spreadsheets, and read as people save them."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from gradmill_protocol.studies.variables import Settings, Value, Variable
from gradmill_protocol.wire.errors import Failure, quoted

# Text that a spreadsheet would run as a formula, trim, or take for a number, a date or a boolean.
_NEEDS_APOSTROPHE = re.compile(
    r"""$|[\s=+\-@'#]|.*\s$|[$€£(.]*\d[\d\s.,:/%)e+-]*([ap]m)?$|(true|false)$
    |(\d+[\s-]*)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?(3)|[\s-]*\d)""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_FAILURES = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none"})
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def write_table(
    variables: list[Variable], rows: Iterable[Iterable[Value]], rewards: list[float], separator: str
) -> str:
    text = io.StringIO()
    # By itself, the writer would not quote a carriage return that is no part of its line ending.
    quoted_all = any("\r" in str(value) for variable in variables for value in variable.values)
    quoting: Any = csv.QUOTE_ALL if quoted_all else csv.QUOTE_MINIMAL
    table = csv.writer(text, delimiter=separator, lineterminator="\n", quoting=quoting)
    table.writerow([*(_cell(variable.name) for variable in variables), "reward"])
    for row, reward in zip(rows, rewards, strict=True):
        table.writerow([*map(_cell, row), "" if math.isnan(reward) else reward])
    return text.getvalue()


def _cell(value: Value) -> str:
    if isinstance(value, str):
        return f"'{value}" if _NEEDS_APOSTROPHE.match(value) else value
    return str(value).lower()


def read_table(
    text: str, variables: list[Variable]
) -> tuple[list[Settings], list[float | None], list[int]]:
    """Return each row's settings, its reward and its line."""
    separator, header, records = _find_header(text)
    columns = [_column_of(name, header) for name in (*(v.name for v in variables), "reward")]
    if len(set(columns)) < len(columns):
        raise Failure("Two variables differ only in letter case. Give each a column of its own.")
    numeric = [at for at, v in zip(columns, variables, strict=False) if not _has_text(v)]
    cells = {row[at].strip() for _, row in records for at in (*numeric, columns[-1])}
    read_number = _number_reader(cells, separator)
    readers = [_value_reader(variable, read_number) for variable in variables]
    settings, rewards = list[Settings](), list[float | None]()
    for line, row in records:
        try:
            if "".join(row[len(header) :]).strip():
                raise Failure(f"It has too many cells. Quote any that holds {separator!r}.")
            each = zip(variables, readers, columns, strict=False)
            settings.append({variable.name: read(row[at]) for variable, read, at in each})
            rewards.append(read_number(cell := row[columns[-1]]))
            if rewards[-1] is None and _folded(cell) not in _FAILURES:
                raise Failure(f"reward is {quoted(cell)}. Give a number, or nothing for a failure.")
        except Failure as fault:
            raise Failure(f"Line {line}: {fault}") from None
    return settings, rewards, [line for line, _ in records]


def _find_header(text: str) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The separator is the one that splits some line into `reward` and other columns."""
    for separator in ",;\t|":
        lines = io.StringIO(text, newline="")
        read = partial(csv.reader, lines, delimiter=separator, skipinitialspace=True)
        for header in (top := read()):
            if len(header) > 1 and "reward" in map(_folded, header):
                # Strictly from here, or a quote that is never closed would swallow the other rows.
                body, padding = read(strict=True), [""] * len(header)
                rows = (row + padding for row in body if "".join(row).strip() and row != header)
                return separator, header, [(top.line_num + body.line_num, row) for row in rows]
    raise Failure("No line names the columns. There must be one for each variable, and `reward`.")


def _column_of(name: str, header: list[str]) -> int:
    exact = [at for at, cell in enumerate(header) if cell.strip() == _cell(name)]
    found = exact or [at for at, cell in enumerate(header) if _folded(cell) == _folded(_cell(name))]
    if len(found) != 1:
        raise Failure(f"There must be one column named {quoted(name)}, but there are {len(found)}.")
    return found[0]


def _number_reader(cells: set[str], separator: str) -> Callable[[str], float | None]:
    """A number such as 1,234 is read only if the file's other numbers show its decimal mark."""
    clear = "".join(c for c in cells if _NUMBER.fullmatch(c) and not _MAYBE_THOUSANDS.fullmatch(c))
    mark = "," if "," in clear else "." if "." in clear or separator != ";" else ""

    def read(cell: str) -> float | None:
        if not _NUMBER.fullmatch(cell := cell.strip().replace("\N{MINUS SIGN}", "-")):
            return None
        if set(cell) & ({".", ","} - {mark}):
            raise Failure(
                f"{quoted(cell)} may hold a decimal mark or a thousands separator. "
                "Save it with commas between cells, decimal points and no thousands separators."
            )
        return float(cell.replace(",", "."))

    return read


def _value_reader(
    variable: Variable, read_number: Callable[[str], float | None]
) -> Callable[[str], Any]:
    exact = {_cell(value): value for value in variable.values if isinstance(value, str | bool)}
    folded: dict[str, list[Value]] = {}
    for cell, value in exact.items():
        folded.setdefault(_folded(cell), []).append(value)

    @cache
    def read(cell: str) -> Value:
        if cell in exact:
            return exact[cell]
        number = read_number(cell)
        if number is not None and not math.isnan(variable.coordinate_of(number)):
            return number
        if len(alike := folded.get(_folded(cell), [])) == 1:
            return alike[0]
        if number in (0, 1) and _cell(number == 1) in exact:
            return number == 1
        raise Failure(variable.refusal_of(cell))

    return read


def _has_text(variable: Variable) -> bool:
    return any(isinstance(value, str) for value in variable.values)


def _folded(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip().removeprefix("'").strip()).casefold()
