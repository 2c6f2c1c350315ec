"""The embedded exporter's process. Its settings come on standard input, which then stays open."""

import os
import pickle
import signal
import sys
import threading
from dataclasses import replace

from gpuvitals.util.errors import UsageError

STOP_SIGNAL = signal.SIGRTMAX
# Schedulers send these to every process of a job, to ask it for a checkpoint or to end it. This
# process must outlast the ranks, to record how they ended and to tell the other nodes.
_MEANT_FOR_THE_JOB = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> int:
    for number in _MEANT_FOR_THE_JOB:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(STOP_SIGNAL, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        settings = replace(pickle.load(sys.stdin.buffer), keeps_state=True)
    except EOFError:
        return 0
    threading.Thread(target=_stop_with_the_launcher, daemon=True).start()

    # These are slow to import, so they come after the signals have been set.
    from gpuvitals.http.server.app import serve
    from gpuvitals.launcher.handover import give_way_when_asked
    from gpuvitals.reports.stage import ReportStage
    from gpuvitals.sampling.assembly import live_sampler
    from gpuvitals.util import logs

    logs.configure(settings.log_level, settings.log_format)
    for address in settings.listen_addresses:
        give_way_when_asked(address.port, _stop)
    try:
        serve(settings, live_sampler(settings, ReportStage), stop_signals=[STOP_SIGNAL])
    except UsageError as error:
        print(f"gpuvitals: no metrics are served: {error}", file=sys.stderr)
        return 2
    return 0


def _stop_with_the_launcher() -> None:
    os.read(0, 1)
    _stop()


def _stop() -> None:
    os.kill(os.getpid(), STOP_SIGNAL)
