import json

from gradmill_protocol.wire.replies import EstimateReply
from tests.support.engine import from_tables


def test_a_typed_reply_can_be_saved_as_json():
    request = {"logits": [[0, 1]], "batched": True, "reward": {"table": [[2, 2]]}}
    reply = EstimateReply.model_validate(from_tables(request | {"estimator": "rloo"}))
    saved = json.loads(reply.model_dump_json())
    assert saved["gradient"] == [[0, 0]]
    assert saved["diagnostics"]["stderr"] == [[None, None]]
