"""A bound on the large bodies that one process holds, so that overload cannot exhaust memory."""

from gradmill_protocol.wire.errors import QueueFull

# The HTTP server buffers this much for any connection, so a smaller body is never refused.
SMALL_BYTES = 2**16


class Buffers:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held = 0


class Holding:
    """One request's part of the buffers."""

    __slots__ = ("_buffers", "_size")

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._size = 0

    def require_room(self, size: int) -> None:
        """Raise 429 unless this request could hold `size` bytes. Alone, it always can."""
        others = self._buffers.held - self._size
        if others and size > SMALL_BYTES and others + size > self._buffers.capacity:
            raise QueueFull(
                "The server holds as many large bodies as it may (GRADMILL_MAX_BUFFERED_BYTES). "
                "Try again shortly.",
                code="server_busy",
            )

    def resize(self, size: int) -> None:
        counted = size if size > SMALL_BYTES else 0
        self._buffers.held += counted - self._size
        self._size = counted
