"""How many cores torch may use for one piece of work.

An operator that is spread over cores waits for the slowest. On a busy machine that made a training
step up to twice as slow as on one core. So short work gets one core, and long work the idle ones.
"""

import os
import sys
from pathlib import Path

import torch

# torch's own choice, read before any thread changes it: OMP_NUM_THREADS, or else every core.
_MOST = torch.get_num_threads()


def use_one_core() -> None:
    _set_for_this_thread(1)


def use_idle_cores() -> None:
    _set_for_this_thread(max(1, min(_MOST, _idle_cores())))


def _idle_cores() -> int:
    """This thread's own among them. Only Linux tells what is running at this moment."""
    if sys.platform != "linux":
        return _MOST
    running = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return (os.cpu_count() or 1) - running + 1


def _set_for_this_thread(count: int) -> None:
    # A thread's first call into torch takes on the count that any thread set last, so ask first.
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
