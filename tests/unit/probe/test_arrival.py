"""The thread that reports for a rank before it has joined its group."""

import os
import subprocess
import sys

PROGRAM = """
import socket, sys, threading, time
from types import SimpleNamespace
from gpuvitals.probe import arrival
from gpuvitals.probe.end_signals import EndSignals
from gpuvitals.probe.parts import Parts
from gpuvitals.probe.rendezvous.target import TcpTarget

def note(event, arguments):
    if event == "import" and threading.current_thread() is not threading.main_thread():
        print(arguments[0])

sys.addaudithook(note)
arrival._MEET_AFTER = 0
process = SimpleNamespace(parts=Parts(), end_signals=EndSignals(), torch=arrival, training_thread=0)
arrival.__version__ = ""
with socket.socket() as store:
    store.bind(("127.0.0.1", 0))
    store.listen()
    store.settimeout(30)
    arrival.Arrival(process).joining(1, 2, TcpTarget(*store.getsockname()))
    store.accept()
"""


def test_the_probes_threads_import_nothing(tmp_path):
    """A child that is forked during an import inherits its lock, and waits for it for ever."""
    env = {**os.environ, "GPUVITALS_PAGE_DIR": str(tmp_path)}
    job = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert (job.returncode, job.stderr, job.stdout) == (0, "", "")
