"""Building blocks of the request models, and pydantic's faults put into one short sentence."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from gradmill_protocol.wire.errors import InvalidRequest, quoted
from gradmill_protocol.wire.suggestions import nearest


def canonical(name: object) -> object:
    """Names ignore case and surrounding space, and `-` equals `_`."""
    return name.strip().lower().replace("-", "_") if isinstance(name, str) else name


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticCustomError("number_type", "Input should be a number, not a boolean")
    return value


# Put it after the bounds in `Annotated`, or pydantic leaves them out of the schema.
Numeric = BeforeValidator(_not_boolean)
Name = BeforeValidator(canonical)


class Model(BaseModel):
    """Part of a request. Unknown fields are refused, and an optional field may be null."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise PydanticCustomError("model_type", "Input should be an object")
        fields = _wire_names(cls)
        for key in data:
            if key not in fields:
                message = f"Unknown field {quoted(key)}. {nearest(key, fields)}"
                raise PydanticCustomError("unknown_field", "{message}", {"message": message})
        return {key: value for key, value in data.items() if value is not None}


@cache
def _wire_names(model: type[BaseModel]) -> Collection[str]:
    return dict.fromkeys(field.alias or name for name, field in model.model_fields.items())


ModelT = TypeVar("ModelT", bound=BaseModel)


def parse(model: type[ModelT], document: object, field: str = "") -> ModelT:
    """Validate, reporting only the first fault and never the input."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        path = field + "".join(map(_step, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ")
        ending = "" if message.endswith((".", "?")) else "."
        raise InvalidRequest(f"{path.lstrip('.') or 'The body'}: {message}{ending}") from None


def parse_named(
    value: object, models: Mapping[str, type[ModelT]], field: str
) -> tuple[str, ModelT]:
    """Read a name, or an object with `name` and that name's options."""
    options = dict(value) if isinstance(value, dict) else {"name": value}
    given = options.pop("name", None)
    name = canonical(given)
    if not isinstance(name, str):
        raise InvalidRequest(f'{field} must be a name, or an object such as {{"name": ...}}.')
    if name not in models:
        raise InvalidRequest(f"{field}: Unknown name {quoted(given)}. {nearest(name, models)}")
    # Generated clients have one class for all names' options, and may send the others as null.
    given_options = {key: item for key, item in options.items() if item is not None}
    return name, parse(models[name], given_options, field)


def _step(step: int | str) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    return f".{step}" if step.isidentifier() and len(step) <= 40 else f"[{quoted(step)}]"
