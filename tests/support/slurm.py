"""A real Slurm with a controller and two nodes. It needs root and cgroup v1.

Each host has its own network, host name, pids, cgroups, /run, /opt and /dev/shm, so that nothing is
left on the machine and several clusters can run at once.

    with Slurm("HealthCheckInterval=1", f"HealthCheckProgram={program}") as slurm:
        job = slurm.submit("srun hostname", "--nodes=2")
        eventually(lambda: slurm.job(job)["JobState"] == "COMPLETED")
        slurm.nodes[0].run("scontrol", "show", "node", "node-a")

The hosts share the machine's other files, and all users can read `slurm.folder`. To reach a
server on a node, make the request inside `with slurm.controller.network.entered():`.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.network import Network
from tests.support.tools import ROOT, require_root, require_tool, unavailable
from tests.support.waiting import eventually

USERS = {"ada": 2001, "grace": 2002}
FIRST_JOB = 4711
_FREEZER = Path("/sys/fs/cgroup/freezer")

_CONFIG = """\
ClusterName=test
SlurmctldHost=outside
SlurmUser=root
AuthInfo=socket={folder}/munge/socket
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run/slurmd
SlurmdPidFile=/run/slurmd.pid
SlurmctldPidFile=/run/slurmctld.pid
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
FirstJobId={first_job}
ReturnToService=2
KillWait=10
MessageTimeout=60
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=node-a,node-b CPUs=16 Gres=gpu:{gpus}
PartitionName=gpu Nodes=ALL Default=YES State=UP
"""


class Host:
    """The controller or a node. It lives until it is closed, or this process dies."""

    def __init__(self, network, folder, readable):
        self.name, self.ip, self.network = network.name, network.ip, network
        self._folder = folder
        self._cgroup = _FREEZER / f"{folder.name}-{self.name}"
        self._cgroup.mkdir()
        self._started = []
        script = Path(__file__).with_name("slurm_host.sh")
        unshare = ["unshare", "--mount", "--cgroup", "--pid", "--fork", "--mount-proc"]
        with network.entered():
            self._holder = subprocess.Popen(
                self._in_cgroup(*unshare, "--kill-child", script, folder, *readable),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        if not self._holder.stdout.readline():
            self.close()
            pytest.fail(f"{self.name} did not start; its error is above")

    def command(self, *words, user="root", env=None):
        """The command line that runs `words` on this host."""
        home = self._folder / "home" / user
        path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        variables = {"HOME": home, "USER": user, "LANG": "C.UTF-8", "PATH": path, **(env or {})}
        holder = self._holder.pid
        return self._in_cgroup(
            *("nsenter", f"--target={holder}", "--net", "--uts", "--mount", "--cgroup"),
            f"--pid=/proc/{holder}/ns/pid_for_children",
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"),
            *("env", "--ignore-environment", f"--chdir={home}"),
            *(f"{name}={value}" for name, value in variables.items()),
            *words,
        )

    def run(self, *words, user="root", env=None, input=None, check=True):
        """Returns the finished process, with its output as text."""
        result = subprocess.run(
            self.command(*words, user=user, env=env),
            input=input or "",
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0 or not check, f"{words}: {result.stdout}{result.stderr}"
        return result

    def start(self, log_name, *words, user="root", env=None):
        """Starts a daemon, which ends with the host. Returns the path of its log."""
        log = self._folder / "log" / f"{self.name}-{log_name}"
        with log.open("a") as output:
            command = self.command(*words, user=user, env=env)
            self._started.append(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            )
        return log

    def close(self):
        self._thaw()  # A frozen process does not die.
        self._holder.stdin.close()  # The kernel ends a pid namespace with its first process.
        for process in (*self._started, self._holder):
            process.wait(60)
        self._holder.stdout.close()
        eventually(self._remove_cgroups)

    def _in_cgroup(self, *words):
        script = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
        return ["sh", "-c", script, *map(str, (self._cgroup, *words))]

    def _thaw(self):
        for state in self._cgroup.rglob("freezer.state"):
            with contextlib.suppress(OSError):  # Slurm has just removed it.
                state.write_text("THAWED")

    def _remove_cgroups(self):
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)
        return True


class Slurm(contextlib.ExitStack):
    """`settings` are more lines of slurm.conf.

    `readable` are more folders that users must reach. `prepare(slurm)` is called once the hosts
    exist and before Slurm starts, to install the programs that the settings name.
    """

    def __init__(self, *settings, gpus=2, readable=(), prepare=None):
        super().__init__()
        require_root()
        for tool in ("slurmctld", "slurmd", "sbatch", "munged"):
            require_tool(tool)
        if not _FREEZER.is_dir():
            unavailable("the Slurm cluster needs cgroup v1")
        try:
            self._create_hosts(settings, gpus, readable)
            if prepare:
                prepare(self)
            self._start_daemons()
        except BaseException:
            self.close()
            raise

    def submit(self, script, *options, user="ada", env=None):
        """Submits a shell script, and returns the job's id."""
        script = f"#!/bin/bash\n{script}\n"
        result = self.controller.run(
            "sbatch", "--parsable", *options, user=user, env=env, input=script
        )
        return result.stdout.strip()

    def scontrol(self, *words):
        return self.controller.run("scontrol", *words).stdout

    def job(self, job_id):
        """The fields of `scontrol show job`, such as JobState, each up to its first space."""
        return _fields(self.scontrol("show", "job", job_id))

    def node(self, name):
        """The fields of `scontrol show node`, such as State, with the whole of any Reason."""
        text = self.scontrol("show", "node", name)
        reason = re.search(r"^\s*Reason=(.*)", text, re.MULTILINE)
        return {**_fields(text), "Reason": reason[1] if reason else ""}

    def output(self, job_id):
        """What the job has printed so far."""
        return Path(self.job(job_id)["StdOut"]).read_text()

    def _create_hosts(self, settings, gpus, readable):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        self.folder.chmod(0o755)
        self.callback(self._print_logs)
        network = self.enter_context(Network(2))
        namespaces = [network.outside, *network.nodes]
        self._write_files(namespaces, settings, gpus)
        readable = {Path(path).resolve() for path in (*readable, ROOT, sys.prefix, sys.base_prefix)}
        self.controller, *self.nodes = (
            self.enter_context(contextlib.closing(Host(namespace, self.folder, readable)))
            for namespace in namespaces
        )

    def _write_files(self, namespaces, settings, gpus):
        folder = self.folder
        for name in ("etc/slurm", "log", "munge", "state", "home/root"):
            (folder / name).mkdir(parents=True)
        for user, uid in USERS.items():
            (folder / "home" / user).mkdir()
            os.chown(folder / "home" / user, uid, uid)
        accounts = {"root": 0, **USERS}.items()
        config = _CONFIG.format(folder=folder, first_job=FIRST_JOB, gpus=gpus)
        files = {
            "passwd": [f"{u}:x:{uid}:{uid}::{folder}/home/{u}:/bin/bash" for u, uid in accounts],
            "group": [f"{user}:x:{uid}:" for user, uid in accounts],
            "hosts": ["127.0.0.1 localhost", *(f"{one.ip} {one.name}" for one in namespaces)],
            "slurm/slurm.conf": [config, *settings],
            "slurm/gres.conf": [f"Name=gpu File=/run/gpu/nvidia{n}" for n in range(gpus)],
            "slurm/cgroup.conf": ["CgroupPlugin=cgroup/v1", "CgroupAutomount=no"],
        }
        for name, lines in files.items():
            (folder / "etc" / name).write_text("\n".join(lines) + "\n")

    def _start_daemons(self):
        munge = self.folder / "munge"
        self.controller.run("mungekey", "--create", f"--keyfile={munge}/key")
        paths = [f"--{name}-file={munge}/{name}" for name in ("key", "pid", "seed")]
        self.controller.start(
            "munged", "munged", "--foreground", f"--socket={munge}/socket", *paths
        )
        eventually((munge / "socket").exists)
        self.controller.start("slurmctld", "slurmctld", "-D")
        for node in self.nodes:
            node.start("slurmd", "slurmd", "-D")
        # A node that has registered has a version, whatever a health check has done to its state.
        eventually(lambda: self.scontrol("show", "nodes").count("Version=") == len(self.nodes))

    def _print_logs(self):
        """pytest shows them when a test fails."""
        for log in (*self.folder.glob("log/*"), *self.folder.glob("home/*/*.out")):
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}")


def _fields(text):
    return dict(reversed(re.findall(r"(?<!\S)([\w/:]+)=(\S*)", text)))
