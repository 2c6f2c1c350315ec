"""Writes a file that stands in for /dev/kmsg."""

import time

FIRST_GPU = "0000:53:00"  # Of the stand-in's H100s.


def log_xid(kmsg, code, address=FIRST_GPU, seconds_ago=0, text="pid=77, name=python"):
    stamp = int((time.monotonic() - seconds_ago) * 1e6)
    with kmsg.open("a") as log:
        log.write(f"4,901,{stamp},-;NVRM: Xid (PCI:{address}): {code}, {text}\n")
