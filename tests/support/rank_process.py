"""A rank without torch: writes a page, says its pid, and steps until its input ends."""

import os
import select
import sys
import time

from gpuvitals.probe.formats import layout
from gpuvitals.probe.page import PageWriter

identity = {"run_id": os.environ.get("GPUVITALS_RUN_ID")}
page = PageWriter(layout.page_folder(), identity, time.monotonic_ns())
page.write_note(layout.RENDEZVOUS, {"job_id": sys.argv[1]})


def step():
    page.loader_waited(3_000_000, time.monotonic_ns())
    number = page.end_step(time.monotonic_ns())
    page.add_timed_step(layout.TimedStep(number, 10_000_000, 3_000_000, 0, {}))
    page.heartbeat(time.monotonic_ns())


step()
time.sleep(0.01)
step()
print(os.getpid(), flush=True)
while not select.select([sys.stdin], [], [], 0.01)[0]:
    step()
status = int(sys.stdin.readline() or 0)
page.exited(status, time.monotonic_ns(), "ValueError" if status else None)
sys.exit(status)
