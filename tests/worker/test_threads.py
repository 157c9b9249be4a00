import threading

import pytest
import torch

from gradmill_worker import threads


@pytest.mark.parametrize(("idle", "cores"), [(-3, 1), (2, 2), (64, 3)])
def test_long_work_takes_idle_cores_and_other_threads_keep_one(monkeypatch, idle, cores):
    monkeypatch.setattr(threads, "_MOST", 3)
    monkeypatch.setattr(threads, "_idle_cores", lambda: idle)
    found = []

    def on_thread(set_cores):
        set_cores()
        found.append(torch.get_num_threads())

    threads.use_one_core()
    for set_cores in (threads.use_idle_cores, threads.use_one_core):
        thread = threading.Thread(target=on_thread, args=(set_cores,))
        thread.start()
        thread.join()
    assert [*found, torch.get_num_threads()] == [cores, 1, 1]
