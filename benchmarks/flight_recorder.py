"""Checks `why --flight-recorder` on real hangs whose faulty ranks are known.

    python -m benchmarks.flight_recorder FOLDER

FOLDER is laid out like tests/attribution/unit/fr_traces in NVIDIA/nvidia-resiliency-ext: one folder
of dumps for each hang, with a fault_injection.log that names the faulty ranks.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path

from gpuvitals.jobs.flight_recorder.verdict import judge_dumps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    logs = sorted(parser.parse_args().folder.glob("*/fault_injection.log"))
    if not logs:
        parser.error("no folder in it has a fault_injection.log")
    wrong = 0
    for log in logs:
        listed = re.search(r"Fault ranks: (\[[\d, ]*\])", log.read_text())
        if listed is None:
            parser.error(f"{log} has no line that starts with 'Fault ranks:'")
        faulty, began = sorted(json.loads(listed[1])), time.perf_counter()
        verdict = judge_dumps(str(log.parent)).verdict
        seconds, named = time.perf_counter() - began, sorted(verdict.ranks)
        wrong += named != faulty
        result = "right" if named == faulty else "WRONG"
        print(f"{log.parent.name}: {result}, faulty {faulty}, named {named} in {seconds:.2f} s")
        print(f"  {verdict.cause}: {verdict.summary}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
