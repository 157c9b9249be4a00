"""What an API process and a worker both need of the operating system."""

import sys
from contextlib import suppress

_OPEN_FILES = 65_536


def allow_open_files() -> None:
    """Each waiting request and each callback holds a socket, and the usual limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if 0 <= soft < most:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
