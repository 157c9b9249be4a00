"""The headers of a callback's call. Signatures are as Standard Webhooks specifies them."""

import base64
from collections.abc import Mapping
from datetime import UTC, datetime

from standardwebhooks import Webhook, WebhookVerificationError

TIMEOUT_HEADER = "Gradmill-Timeout"
"""On a call that has a `timeout_s`: those seconds."""
BUSY_HEADER = "Gradmill-Busy"
"""On a 429: the call has not begun. The worker sends it again at once, and counts no retry."""

_PREFIX = "whsec_"


class Signer:
    """Signs calls in the worker, and checks them in a callback server."""

    def __init__(self, secret: str) -> None:
        try:
            key = base64.b64decode(secret.removeprefix(_PREFIX), validate=True)
        except ValueError:
            key = b""
        if not (secret.startswith(_PREFIX) and key):
            raise ValueError(
                "a callback secret must be whsec_ followed by base64; "
                'make one with: echo "whsec_$(openssl rand -base64 32)"'
            )
        self._webhook = Webhook(key)

    def headers(self, call_id: str, body: bytes) -> dict[str, str]:
        now = datetime.now(UTC)
        return {
            "webhook-id": call_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._webhook.sign(call_id, now, body),
        }

    def accepts(self, headers: Mapping[str, str], body: bytes) -> bool:
        """Whether the signature is right, and no more than five minutes old."""
        try:
            self._webhook.verify(body, dict(headers), json_parse=False)
        except (WebhookVerificationError, ValueError):
            return False
        return True
