import threading
from functools import partial

from gpuvitals.devices.nvml.thread_pool import GpuThreadPool
from tests.support.waiting import eventually


def test_every_task_runs_once_in_each_round():
    pool, done = GpuThreadPool(), []
    for _ in range(200):
        pool.run([partial(done.append, task) for task in range(8)], max_wait=120)
        assert sorted(done) == list(range(8))
        done.clear()


def test_stuck_tasks_hold_up_neither_the_others_nor_the_caller():
    release, done = threading.Event(), []
    tasks = [release.wait] * 7 + [partial(done.append, "last")]
    try:
        GpuThreadPool().run(tasks, max_wait=0.01)
        eventually(lambda: done == ["last"])
    finally:
        release.set()
