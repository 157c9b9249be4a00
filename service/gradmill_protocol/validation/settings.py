"""A study's named variables, and rows that give their values by name."""

import numpy as np

from gradmill_protocol.requests import VariableRequest
from gradmill_protocol.studies.variables import GRID_STEPS, Value, Variable, identity, variable_of
from gradmill_protocol.wire.errors import InvalidRequest, quoted
from gradmill_protocol.wire.suggestions import misspelling_of
from gradmill_protocol.wire.tensors import LARGEST_VALUE, Array

# Closer than this share of their magnitude, the points of a grid could round to one number.
_FINEST_STEP = 1e-14
_LARGEST_INTEGER = 2**63 - 1


def read_variables(requests: list[VariableRequest]) -> tuple[Variable, ...]:
    names: set[str] = set()
    for at, request in enumerate(requests):
        if fault := _fault_of_name(request.name, names) or _fault_of_values(request):
            raise InvalidRequest(f"variables[{at}], {quoted(request.name)}: {fault}")
        names.add(request.name)
    return tuple(variable_of(request.model_dump()) for request in requests)


def read_settings(rows: object, variables: tuple[Variable, ...]) -> Array:
    """[rows, variables] of coordinates."""
    if not variables:
        raise InvalidRequest("This study's variables have no names. Send `samples`.")
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise InvalidRequest('settings must be a list of objects, such as [{"rate": 0.1}].')
    names = dict.fromkeys(variable.name for variable in variables).keys()
    for at, row in enumerate(rows):
        if row.keys() != names:
            if unknown := [name for name in row if name not in names]:
                meant = misspelling_of(str(unknown[0])[:200], names)
                hint = f" Did you mean {quoted(meant)}?" if meant else ""
                raise InvalidRequest(f"settings[{at}]: No variable is {quoted(unknown[0])}.{hint}")
            raise InvalidRequest(f"settings[{at}] has no value for {quoted(min(names - row))}.")
    columns = np.array([[v.coordinate_of(row[v.name]) for row in rows] for v in variables], float)
    if np.isnan(columns).any():
        at, variable = np.argwhere(np.isnan(columns.T))[0]
        value = rows[at][variables[variable].name]
        raise InvalidRequest(f"settings[{at}]: {variables[variable].refusal_of(value)}")
    return np.ascontiguousarray(columns.T)


def _fault_of_name(name: str, taken: set[str]) -> str | None:
    if name in taken or name.casefold() == "reward":
        return "Each variable needs a name of its own, other than `reward`."
    if name != name.strip() or not name.isprintable():
        return "A name has no surrounding space and no control characters."
    return None


def _fault_of_values(request: VariableRequest) -> str | None:
    low, high, values = request.low, request.high, request.values
    if values is not None:
        if request.log or (low, high, request.step) != (None, None, None):
            return "`values` does not go with `low`, `high`, `log` or `step`."
        if not all(map(_is_value, values)):
            return "Each of `values` must be a finite number, text or a boolean."
        return (
            "`values` holds a value twice."
            if len(set(map(identity, values))) < len(values)
            else None
        )
    if low is None or high is None:
        return "Send `values`, or both `low` and `high`."
    if request.log and (low <= 0 or request.step):
        return "`log` needs `low` above 0, and no `step`. For whole numbers, list ordered `values`."
    if not low < high or (request.step or 0) > (high - low) * (1 + 1e-9):
        return "`high` must be above `low`, by at least one `step`. For a constant, use `values`."
    if (request.step or (high - low) / GRID_STEPS) <= _FINEST_STEP * max(-low, high):
        return "The range or its `step` is too small for numbers of this size."
    return None


def _is_value(value: object) -> bool:
    if isinstance(value, int):
        return abs(value) <= _LARGEST_INTEGER
    return abs(value) <= LARGEST_VALUE if isinstance(value, float) else isinstance(value, Value)
