"""Requests to /v1/ppo."""

from gradmill_protocol.requests import PpoRequest
from gradmill_protocol.validation import steps
from gradmill_protocol.validation.estimate import read_deadline, read_run
from gradmill_protocol.validation.policy import SIZES_HINT, read_policy
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.fields import parse
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import naming, require_finite, require_shape
from gradmill_protocol.work.layout import Layout, Policy
from gradmill_protocol.work.rollouts import Ppo

_TENSORS = ("logits", "mask", "advantages", "old_log_probs", "reference_logits")
_ONE_FOR_EACH_STEP = (
    "one number for each step, and axis 0 of `logits` counts the steps. Flatten episodes and time "
    "into that axis, and sum a step's log-probabilities over its variables"
)


@naming("step", (*_TENSORS, "actions", "action_mask"))
def read_ppo(document: object, limits: Limits) -> Ppo:
    request = parse(PpoRequest, document)
    sent = steps.read_steps(request, _TENSORS, limits, SIZES_HINT)
    logits, other = sent.pop("logits"), sent.pop("reference_logits", None)
    if not (shape := logits.shape[:1]):
        raise InvalidRequest("logits is one number, but needs an axis of steps.")
    sent = {field: steps.shaped(sent[field], shape, field, _ONE_FOR_EACH_STEP) for field in sent}
    live = steps.as_flags(sent["mask"], None, "mask") if "mask" in sent else None
    played = steps.read_played(request, logits, shape, live, name_step, limits)
    layout, reference = played.policy.layout, None
    _check_closed_forms(request, layout)
    if (old_log_probs := sent.get("old_log_probs")) is not None:
        old_log_probs = steps.check_log_probs(old_log_probs, live, layout, "old_log_probs")
    if other is not None:
        require_shape(other, logits.shape, "reference_logits", "the shape of `logits`")
        reference = read_policy(request, other, 1, name_step, limits, live, "reference_logits")
        if layout.has_kl:
            _check_reference(played.policy, reference)
    elif request.kl:
        raise InvalidRequest("`kl` needs `reference_logits`: those of the policy to stay close to.")
    return Ppo(
        played=played,
        advantages=require_finite(steps.cleared(sent["advantages"], live), "advantages"),
        old_log_probs=old_log_probs,
        live=live,
        reference=reference if layout.has_kl else None,
        clip=request.clip,
        clip_high=request.clip_high,
        entropy=request.entropy,
        kl=request.kl,
        normalize=request.normalize,
        deadline_s=read_deadline(request, limits),
        run=read_run(request),
    )


def name_step(index: int) -> str:
    return f"step {index}"


def _check_closed_forms(request: PpoRequest, layout: Layout) -> None:
    for part in (each.layout for each in layout.parts):
        for field, lacking in (("entropy", not part.has_entropy), ("kl", not part.has_kl)):
            if lacking and getattr(request, field):
                raise InvalidRequest(
                    f"`{field}` has no closed form for {part.distribution} variables. Leave it "
                    "out, and add an estimate of it to the rewards."
                )


def _check_reference(policy: Policy, reference: Policy) -> None:
    """Refuse a reference that rules out what the policy can draw, since the KL is then infinite."""
    for part in policy.layout.parts:
        own, other, family = policy.part(part), reference.part(part), part.layout.family
        if not (family.is_index or family.is_bit):
            continue
        faults = own.possible() & ~other.possible()
        if family.is_bit:
            faults |= other.certain() & ~own.certain()
        if faults.any():
            step = int(faults.reshape(policy.problems, -1).any(1).argmax())
            raise InvalidRequest(
                f"In step {step}, `reference_logits` rules out an action that `logits` "
                "allows, so the KL is infinite. Mask both alike, or use `action_mask`."
            )
