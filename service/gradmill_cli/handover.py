"""`gradmill study --hand-over`: move a key's studies and runs to its replacement.

It works on the store itself, so the old key need no longer open the API. That also keeps it to
the operator: a leaked key alone cannot take them away.
"""

import asyncio
import os

from gradmill_cli.environment import load
from gradmill_protocol.wire.errors import Failure
from gradmill_queue import QueueSettings, open_queue
from gradmill_queue.runs import Runs
from gradmill_queue.studies import Studies
from gradmill_service.access import owner_of_key

_PAGE = 1000


def hand_over() -> None:
    old, new = (os.environ.get(name) for name in ("GRADMILL_OLD_API_KEY", "GRADMILL_API_KEY"))
    if old is None or new is None:
        raise Failure(
            "--hand-over needs both keys: the old in GRADMILL_OLD_API_KEY, and the new in "
            "GRADMILL_API_KEY. An empty one stands for a server without keys."
        )
    if owner_of_key(old) == owner_of_key(new):
        raise Failure("GRADMILL_OLD_API_KEY and GRADMILL_API_KEY hold the same key.")
    settings = load(QueueSettings)
    moved = asyncio.run(_move(settings, owner_of_key(old), owner_of_key(new)))
    if not any(moved.values()):
        where = "GRADMILL_REDIS_URL" if settings.redis_url else settings.data_dir
        raise Failure(
            f"The old key has no studies or runs in {where}. Run this with the server's own "
            "GRADMILL_DATA_DIR or GRADMILL_REDIS_URL."
        )
    taken = []
    for kind, names in moved.items():
        if names:
            print(f"Handed over {sum(names.values())} of {len(names)} {kind}.")
        if left := [repr(name) for name, done in names.items() if not done]:
            taken.append(f"{kind} named {', '.join(left)}")
    if taken:
        raise Failure(
            f"The new key already has {' and '.join(taken)}. "
            "Export and delete those, and run this again."
        )


async def _move(settings: QueueSettings, old: str, new: str) -> dict[str, dict[str, bool]]:
    """For each kind, by name, whether it was moved."""
    moved: dict[str, dict[str, bool]] = {"studies": {}, "runs": {}}
    async with open_queue(settings) as queue:
        keepers: list[Studies | Runs] = [queue.studies, queue.runs]
        for names, keeper in zip(moved.values(), keepers, strict=True):
            before = None
            while True:
                items, before = await keeper.page(old, _PAGE, before)
                for item in items:
                    names[item.name] = await keeper.hand_over(old, item.name, new)
                if before is None:
                    break
    return moved
