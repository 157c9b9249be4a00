"""Labels of problems and of groups: text or whole numbers."""

from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import read_tensor

_LONGEST_LABEL = 1024


def read_labels(value: object, field: str, count: int, noun: str, limits: Limits) -> list[str]:
    """Labels are compared as text, so 7, 7.0 and "7" are the same label."""
    if isinstance(value, dict):
        value = read_tensor(value, field, limits).tolist()
    if not isinstance(value, list) or len(value) != count:
        raise InvalidRequest(f"{field} must be a list of {count:,} labels, one for each {noun}.")
    labels = []
    for index, label in enumerate(value):
        if type(label) is float and label.is_integer():
            label = int(label)
        if type(label) not in (str, int) or len(str(label)) > _LONGEST_LABEL:
            raise InvalidRequest(
                f"{field}[{index}] must be a whole number, or text of at most "
                f"{_LONGEST_LABEL:,} characters ({noun} {index})."
            )
        labels.append(str(label))
    return labels
