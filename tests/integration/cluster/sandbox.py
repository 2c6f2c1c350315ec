"""Namespaces and cgroups in which a kubelet can run without touching the machine.

There is no route out. Closing the sandbox, or the death of this process, ends all that is in it.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from tests.support.tools import ROOT, require_root, require_tool, unavailable
from tests.support.waiting import eventually

NAMESPACES = ["--mount", "--net", "--uts", "--ipc", "--cgroup", "--pid"]
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# Joins the cgroups named before "--", then becomes the command after it.
JOIN_CGROUPS = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'


def run(*command, timeout=240, **options):
    """The output of a command that has to succeed."""
    command = [str(word) for word in command]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == 0, f"{result.stderr}{result.stdout}from: {command[-12:]}"
    return result.stdout


def require_sandbox():
    require_root()
    for tool in ("unshare", "nsenter", "catatonit", "ip", "pgrep"):
        require_tool(tool)
    if not Path("/sys/fs/cgroup/memory/cgroup.procs").exists():
        unavailable("the sandbox needs cgroup v1, and this machine has only v2")
    if subprocess.run(["unshare", *NAMESPACES, "true"], capture_output=True).returncode:
        unavailable("this machine does not let root create namespaces")


def own_cgroups():
    """The folder of this process's cgroup in each mounted hierarchy."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        hierarchy = Path("/sys/fs/cgroup", controllers.removeprefix("name=") or "unified")
        if hierarchy.is_dir():
            yield hierarchy / path.lstrip("/")


def create_cgroup(parent, name):
    """Nesting keeps the node within whatever memory and CPU the test run was given."""
    child = parent / name
    child.mkdir()
    for setting in ("cpuset.cpus", "cpuset.mems"):
        if (parent / "cpuset.memory_migrate").exists():  # A v1 cpuset starts with no CPU.
            (child / setting).write_text((parent / setting).read_text())
    return child


def remove_cgroup(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(folder)
    return True


def join_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")


class Sandbox:
    """Keeps its files in `folder`, and sees that folder's siblings and the checkout."""

    def __init__(self, folder):
        self.folder = folder
        self.logs = folder / "logs"
        self._daemons = []

    def __enter__(self):
        self.logs.mkdir()
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, self.folder / "var", ignore_errors=True)
            self._cgroups = []
            name = f"gpuvitals-test-{uuid.uuid4().hex[:8]}"
            for parent in own_cgroups():
                self._cgroups.append(cgroup := create_cgroup(parent, name))
                undo.callback(eventually, lambda cgroup=cgroup: remove_cgroup(cgroup))
            holder = self._start_holder()
            undo.callback(self._stop, holder)
            assert holder.stdout.readline() == b"ready\n", "the sandbox did not start"
            self._init = run("pgrep", "--parent", holder.pid).strip()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def _start_holder(self):
        unshare = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        script = ["bash", Path(__file__).with_name("enter_sandbox.sh"), self.folder]
        kept = [ROOT, sys.prefix, sys.base_prefix, self.folder.parent]
        return subprocess.Popen(
            self._in_cgroups(*unshare, "catatonit", "--", *script, *kept),
            env={"PATH": SYSTEM_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def _stop(self, holder):
        holder.communicate(timeout=120)
        for daemon in self._daemons:
            daemon.wait(60)

    def _in_cgroups(self, *command):
        return ["sh", "-ec", JOIN_CGROUPS, "sh", *self._cgroups, "--", *command]

    def command(self, *command):
        """The command line that runs `command` inside, with none of our environment."""
        enter = ["nsenter", f"--target={self._init}", *NAMESPACES]
        clean = [
            "env",
            "-i",
            f"--chdir={self.folder}",
            f"PATH={SYSTEM_PATH}",
            f"HOME={self.folder}",
        ]
        return [str(word) for word in self._in_cgroups(*enter, *clean, *command)]

    def run(self, *command, **options):
        return run(*self.command(*command), **options)

    def start(self, name, *command):
        """Starts a daemon that lives as long as the sandbox."""
        with (self.logs / f"{name}.log").open("w") as log:
            self._daemons.append(
                subprocess.Popen(
                    self.command(*command), stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            )

    def path(self, inside):
        """Where a path of the sandbox is, seen from outside."""
        return Path(f"/proc/{self._init}/root{inside}")

    @contextlib.contextmanager
    def network(self):
        """Puts this thread, and the processes that it starts, on the sandbox's network."""
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self._init}/ns/net") as inside:
            join_network(inside)
            try:
                yield
            finally:
                join_network(home)
