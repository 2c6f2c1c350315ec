"""`gpuvitals run` as a wrapper: the command must not be able to tell."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpuvitals.cli.main import main
from gpuvitals.probe import BOOTSTRAP_DIR
from tests.support.exporter import GPUVITALS
from tests.support.tools import RANK_PROCESS, require_root, require_tool

RUN = (*GPUVITALS, "run", "--no-serve")
RANK = (sys.executable, RANK_PROCESS, "my-job")
# Says which signals arrive, each time that one does, until SIGPWR.
LISTENER = """
import os, signal
heard = {signal.SIGINT, signal.SIGTERM, signal.SIGURG, signal.SIGPWR}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print("ready", os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp(), flush=True)
while (number := signal.sigwait(heard)) != signal.SIGPWR:
    print(number.name, flush=True)
"""


@pytest.fixture
def run(env, tmp_path):
    def run(*words, stdin="", extra_env=None, **options):
        options |= {"env": env | (extra_env or {}), "cwd": tmp_path, "timeout": 120}
        command = [*RUN, *map(str, words)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, **options)

    return run


def test_arguments_streams_and_exit_status_pass_through(run):
    script = 'cat; printf "[%s]" "$@"; echo oops >&2; exit 7'
    result = run("--", "sh", "-c", script, "sh", "--", "--no-serve", "a b", "", stdin="input ")
    assert (result.returncode, result.stderr) == (7, "oops\n")
    assert result.stdout == "input [--][--no-serve][a b][]"


@pytest.mark.parametrize("name", ["TERM", "KILL"])
def test_it_dies_of_the_signal_that_killed_the_command(run, name):
    assert run("sh", "-c", f"kill -{name} $$").returncode == -getattr(signal, f"SIG{name}")


def test_the_command_inherits_descriptors_and_signals_as_it_would_without_run(run, tmp_path):
    words = ["sh", "-c", "ls /proc/$$/fd; exec grep -E 'Sig(Blk|Ign)' /proc/self/status"]

    with (tmp_path / "extra").open("w") as extra:
        options = {"pass_fds": [extra.fileno()]}
        options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
        alone = subprocess.run(words, capture_output=True, text=True, **options)
        wrapped = run(*words, **options)
    (*expected, ignored), (*found, ignored_too) = alone.stdout.split(), wrapped.stdout.split()
    assert found == expected
    assert ignored_too[-7:] == ignored[-7:]  # Above these are the C library's own.


def test_a_script_without_a_shebang_runs_and_a_missing_command_is_named(run, tmp_path):
    (tmp_path / "script").write_text("exit 5")
    assert run("./script").returncode == 126
    (tmp_path / "script").chmod(0o755)
    assert run("./script").returncode == 5
    result = run("./nothing")
    assert result.returncode == 127
    assert result.stderr == "gpuvitals: cannot run './nothing': No such file or directory\n"


def test_each_signal_arrives_once_whether_sent_to_run_or_to_its_group(spawn):
    process = spawn(*RUN, sys.executable, "-c", LISTENER)
    assert process.stdout.readline() == "ready False\n"
    for send in (os.kill, os.killpg, os.kill):
        for number in (signal.SIGTERM, signal.SIGINT):
            send(process.pid, number)
            assert process.stdout.readline() == f"{number.name}\n"
        # Lower numbers are taken first, so once this one is through, `run` has dealt with the rest.
        os.kill(process.pid, signal.SIGURG)
        assert process.stdout.readline() == "SIGURG\n"
    process.send_signal(signal.SIGPWR)
    assert (process.stdout.read(), process.wait()) == ("", 0)


def test_the_command_has_the_terminal_and_hears_ctrl_c_once(spawn):
    ours, theirs = pty.openpty()
    name = os.ttyname(theirs)
    process = spawn(
        *(*RUN, sys.executable, "-c", LISTENER),
        stdin=theirs,
        preexec_fn=lambda: os.close(os.open(name, os.O_RDWR)),  # Makes it the controlling one.
    )
    assert process.stdout.readline() == "ready True\n"
    os.write(ours, b"\x03")
    assert process.stdout.readline() == "SIGINT\n"
    process.send_signal(signal.SIGPWR)
    assert (process.stdout.read(), process.wait()) == ("", 0)
    os.close(ours)
    os.close(theirs)


def test_flags_reach_the_probe_and_the_users_pythonpath_stays(run, tmp_path):
    result = run(
        *("--rendezvous=tcp://127.0.0.1:1", "--launch.method=off", "--job.hang-after=1m"),
        *("--web.advertise-address=node-a:9", "--web.listen-address=:9", "--page-dir=here"),
        *(sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"),
        extra_env={"PYTHONPATH": "/mine"},
    )
    expected = {
        "PYTHONPATH": f"{BOOTSTRAP_DIR}:/mine",
        "GPUVITALS_RENDEZVOUS": "tcp://127.0.0.1:1",
        "GPUVITALS_LAUNCH_METHOD": "off",
        "GPUVITALS_JOB_HANG_AFTER": "60000ms",
        "GPUVITALS_ADVERTISE_ADDRESS": "node-a:9",
        "GPUVITALS_WEB_LISTEN_ADDRESS": ":9",
        "GPUVITALS_PAGE_DIR": f"{tmp_path}/here",
    }
    assert expected.items() <= json.loads(result.stdout).items()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rendezvous=tcp://host"], "port"),
        (["--rendezvous=env://"], "MASTER_ADDR"),
        (["--rendezvous=file:///no/such/place"], "does not exist"),
        (["--rendezvous="], "empty"),
        (["--launch.method=guess"], "guess"),
        (["--job.hang-after=soon"], "soon"),
        (["--web.config.file", __file__], "test_run.py"),
        (["--client.config.file", __file__], "test_run.py"),
    ],
)
def test_a_mistake_is_named_in_one_line_before_anything_starts(flags, cause, capsys, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setattr("gpuvitals.cli.run.Command", lambda *_: pytest.fail("it was started"))
    assert main(["run", *flags, "--", "true"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_no_command_is_a_mistake(capsys):
    assert main(["run", "--"]) == 2
    assert "no command" in capsys.readouterr().err


def test_nothing_heavy_is_imported_before_the_command_starts(env):
    script = (
        "import os, sys; from gpuvitals.cli.main import main;"
        "os.posix_spawnp = lambda *_, **__: sys.exit(' '.join(sys.modules));"
        "main(['run', '--', 'true'])"
    )
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    imported = set(result.stderr.split())
    assert "gpuvitals.cli.run" in imported
    heavy = {
        "prometheus_client",
        "dataclasses",
        "asyncio",
        "logging",
        "subprocess",
        "socket",
        "gpuvitals.jobs",
    }
    assert not imported & heavy


def test_the_summary_covers_this_runs_jobs_only_and_a_flag_silences_it(run):
    quiet = run("--quiet", *RANK[:-1], "earlier-job")
    assert (quiet.returncode, quiet.stderr) == (0, "")
    verdict, heading, shares, step, loader, report = run(*RANK).stderr.splitlines()
    assert verdict == "gpuvitals: finished cleanly after 2 steps"
    assert heading == "gpuvitals:   job my-job, 1 rank, 2 steps"
    path = Path(report.split()[-1])
    assert json.loads(path.read_text())["verdict"]["state"] == "finished"
    assert len(list(path.parent.glob("earlier-job@*"))) == 1
    assert "compute" in shares
    assert step.split()[1:3] == ["step", "p50"]
    assert loader.split()[1:4] == ["loader", "wait", "p50"]
    assert float(loader.split()[4]) == pytest.approx(3, rel=0.015)


def test_the_summary_of_a_failed_job_gives_the_verdict(run):
    result = run(*RANK, stdin="3\n")
    assert result.returncode == 3
    assert "ValueError" in result.stderr.splitlines()[0]


def test_no_rank_is_blamed_for_an_end_that_the_user_asked_for(spawn):
    process = spawn(*RUN, *RANK, stderr=subprocess.PIPE)
    process.stdout.readline()
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM
    verdict, heading, shares, *_ = process.stderr.readlines()
    assert "rank 0" not in verdict
    assert "my-job" in heading
    assert "step time" in shares


def test_as_a_containers_first_process_it_reaps_orphans_and_reports_signals(spawn):
    require_root()
    orphan = (
        "orphan=$(sh -c 'sleep 0.1 >&- & echo $!'); while [ -e /proc/$orphan ]; do sleep 0.02; done"
    )
    isolate = (require_tool("unshare"), "--pid", "--fork", "--mount-proc", "--kill-child")
    process = spawn(*isolate, *RUN, "sh", "-c", f"{orphan}; kill -TERM $$")
    assert process.wait(60) == 128 + signal.SIGTERM


def test_a_command_that_never_reports_is_told_why(run):
    assert "no process reported" in run("true").stderr


def test_a_closed_stderr_does_not_change_the_status(spawn):
    process = spawn(*RUN, *RANK, stderr=subprocess.PIPE)
    process.stderr.close()
    process.stdin.close()
    assert process.wait(60) == 0


def test_the_installed_probe_is_whole_readable_and_can_be_installed_again(tmp_path, capsys):
    umask = os.umask(0o077)
    try:
        statuses = [main(["install-probe", str(tmp_path / "volume")]) for _ in range(2)]
    finally:
        os.umask(umask)
    assert statuses == [0, 0]
    assert capsys.readouterr().out == f"PYTHONPATH={tmp_path}/volume/bootstrap\n" * 2
    source = Path(BOOTSTRAP_DIR).parent
    for pattern in ("*.py", "*.c"):
        for file in source.rglob(pattern):
            assert (tmp_path / "volume" / file.relative_to(source)).read_text() == file.read_text()
    assert all(path.stat().st_mode & 0o004 for path in (tmp_path / "volume").rglob("*"))


def test_installing_the_probe_overwrites_nothing_else(tmp_path, capsys):
    (tmp_path / "session.py").write_text("mine")
    assert main(["install-probe", str(tmp_path)]) == 2
    assert main(["install-probe", str(tmp_path / "session.py/below")]) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert len(capsys.readouterr().err.splitlines()) == 2
