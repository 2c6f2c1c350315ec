"""The probe's thread and the job's both write step totals, and neither waits for the other."""

import threading
from types import SimpleNamespace

from gpuvitals.probe.totals import TotalsWriter


def test_a_write_returns_at_once_while_another_thread_is_stopped_inside_one():
    entered, may_go_on, recorded = threading.Event(), threading.Event(), []

    def record(wait):
        entered.set()
        may_go_on.wait(10)
        recorded.append(wait)

    page = SimpleNamespace(loader_wait=SimpleNamespace(record=record))
    totals = TotalsWriter(SimpleNamespace(), page, None, None)
    totals.loader_waits.extend([1, 2])
    stopped = threading.Thread(target=totals.write)
    stopped.start()
    entered.wait()
    totals.write()
    assert recorded == []
    may_go_on.set()
    stopped.join()
    assert recorded == [1, 2]
