import threading

import pytest
import torch

from gradmill_worker.jobs import compute


@pytest.mark.parametrize(("idle", "cores"), [(-3, 1), (2, 2), (64, 3)])
def test_long_work_takes_idle_cores_and_other_threads_keep_one(monkeypatch, idle, cores):
    monkeypatch.setattr(compute, "_MOST_CORES", 3)
    monkeypatch.setattr(compute, "_idle_cores", lambda: idle)
    found = []

    def on_thread(set_cores):
        set_cores()
        found.append(torch.get_num_threads())

    compute.use_one_core()
    for set_cores in (compute.use_idle_cores, compute.use_one_core):
        thread = threading.Thread(target=on_thread, args=(set_cores,))
        thread.start()
        thread.join()
    assert [*found, torch.get_num_threads()] == [cores, 1, 1]
