"""How long `jobs` and `why` take over a full folder of reports.

Run from the repository's root: python -m benchmarks.reports
"""

import os
import resource
import statistics
import subprocess
import tempfile
import time

from benchmarks.bytecode import compile_as_pip_does
from tests.support.exporter import GPUVITALS
from tests.support.reports import refusing_address, save, stored_report

REPORTS = 10_000
RANKS = 8
RUNS = 5
LIMIT_SECONDS = 1.0


def fill(state_dir):
    report = stored_report(world_size=RANKS)
    report["ranks"] = [report["ranks"][0] | {"rank": rank} for rank in range(RANKS)]
    report["gpus"] = [report["gpus"][0] | {"index": index} for index in range(RANKS)]
    paths = [
        save(state_dir, report | {"job_id": f"slurm-{number}-9f31c2"}) for number in range(REPORTS)
    ]
    return paths[0].stat().st_size


def timed(words, env):
    """The wall time and the CPU time of a whole process."""

    def cpu():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    wall_before, cpu_before = time.monotonic(), cpu()
    subprocess.run([*GPUVITALS, *words], env=env, check=True, capture_output=True)
    return time.monotonic() - wall_before, cpu() - cpu_before


def main():
    compile_as_pip_does()
    with tempfile.TemporaryDirectory() as state_dir, refusing_address() as address:
        print(f"{REPORTS} reports of {RANKS} ranks, {fill(state_dir) / 1024:.0f} KiB each")
        env = os.environ | {
            "GPUVITALS_STATE_DIR": state_dir,
            "GPUVITALS_WEB_LISTEN_ADDRESS": address,
        }
        medians = {}
        for command in ("jobs", "jobs --all", "why 4711"):
            runs = [timed(command.split(), env) for _ in range(RUNS)]
            medians[command], cpu = map(statistics.median, zip(*runs, strict=True))
            print(f"{command:12} {medians[command]:.2f} s, with {cpu:.2f} s of CPU")
    return int(medians["jobs"] > LIMIT_SECONDS)


if __name__ == "__main__":
    raise SystemExit(main())
