"""python -m benchmarks.chaos [--minutes 30] [--seed 1]"""

import argparse
import os
import time

from benchmarks.chaos.run import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=int, default=30, help="of faults, with a calm after each")
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()

began = time.monotonic()
watch, faults = run(args.seed, args.minutes, 60, lambda line: print(line, flush=True))
print(f"{faults.total()} faults and {watch.scrapes} scrapes in {time.monotonic() - began:.0f} s")
for allowed, took in sorted(watch.slowest.items()):
    print(f"slowest answer of those allowed {allowed:g} s: {took * 1000:.0f} ms")
print(f"oldest reading {watch.oldest:.2f} s, most series of jobs {watch.most_job_series}")
print(f"job states seen: {', '.join(sorted(watch.states_seen))}")
print(f"reasons seen: {', '.join(sorted(watch.reasons_seen))}")
print(f"load average {os.getloadavg()[2]:.1f}")
