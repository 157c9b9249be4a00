"""The `distribution` and `sizes` of a request, which with the logits' shape give its layout."""

from gradmill_protocol.catalog.options import (
    DISTRIBUTION_OPTIONS,
    PART_OPTIONS,
    CategoricalPart,
    MixedOptions,
)
from gradmill_protocol.requests.common import PolicyFields
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.fields import parse_named
from gradmill_protocol.work.families import FAMILIES
from gradmill_protocol.work.layout import Layout


def read_layout(request: PolicyFields, shape: tuple[int, ...], leading_axes: int) -> Layout:
    """`shape` is that of one problem's logits."""
    name, options = parse_named(request.distribution, DISTRIBUTION_OPTIONS, "distribution")
    family, sizes = FAMILIES[name], tuple(request.sizes) if request.sizes else None

    def wrong_shape(reason: str) -> InvalidRequest:
        hint = " Its leading axes count problems (`batched`) or steps." if leading_axes else ""
        if not leading_axes and len(shape) > 1 and (family.coupled or name == "mixed"):
            hint = " For several problems, set `batched`."
        return InvalidRequest(f"One problem's logits have shape {list(shape)}, but {reason}.{hint}")

    if sizes is not None and not family.has_category_axis:
        hint = "Put it in its part." if isinstance(options, MixedOptions) else "Leave it out."
        raise InvalidRequest(f"sizes is for categorical variables, not {name}. {hint}")
    if isinstance(options, MixedOptions):
        members = tuple(_read_part(part, index) for index, part in enumerate(options.parts))
        layout = Layout(name, shape, members=members)
        if shape != (total := layout.parts[-1].sent.stop,):
            raise wrong_shape(f"its parts take [{total}]: {_describe_widths(layout)}")
        return layout
    if family.has_category_axis and not shape:
        raise wrong_shape("logits needs an axis of categories")
    if family.coupled and len(shape) != 1:
        raise wrong_shape(f"a {name} takes one logit for each item")
    if family.is_real and shape[-1:] != (2,):
        raise wrong_shape(f"a {name} variable takes a last axis of 2")
    layout = Layout(name, shape, sizes, **dict(options))
    if layout.k is not None and layout.k > shape[0]:
        raise InvalidRequest(f"distribution.k is {layout.k}, but logits has only {shape[0]} items.")
    if sizes is not None and sum(sizes) != shape[-1]:
        raise InvalidRequest(
            f"sizes sums to {sum(sizes):,}, but the last axis of logits has length {shape[-1]:,}."
        )
    return layout


def _read_part(value: object, index: int) -> Layout:
    field = f"distribution.parts[{index}]"
    name, parsed = parse_named(value, PART_OPTIONS, field)
    if isinstance(parsed, CategoricalPart):
        return Layout(name, (sum(parsed.sizes),), tuple(parsed.sizes))
    options = dict(parsed)
    count = options.pop("count")
    if options.get("k", 0) > count:
        raise InvalidRequest(f"{field}.k is {options['k']}, but its `count` is only {count} items.")
    return Layout(name, (count, 2) if FAMILIES[name].is_real else (count,), **options)


def _describe_widths(layout: Layout) -> str:
    shown = layout.parts[:8]
    widths = [
        f"{part.sent.stop - part.sent.start} for {part.layout.distribution}" for part in shown
    ]
    return ", ".join(widths + ["..."] * (len(layout.parts) > len(shown)))
