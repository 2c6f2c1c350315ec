"""Nodes as network namespaces on one bridge, which is in a namespace with no route out."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess

import psutil

from tests.support.tools import require_root, require_tool, unavailable

_libc = ctypes.CDLL(None, use_errno=True)


class Namespace:
    """Lives until it is closed, or this process dies."""

    def __init__(self, name, ip=None):
        self.name, self.ip = name, ip
        script = "echo; exec cat"
        self._holder = subprocess.Popen(
            [require_tool("unshare"), "--net", "--uts", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            unavailable("this machine does not let root create namespaces")
        self.pid = self._holder.pid
        with self.entered():
            socket.sethostname(name)

    @contextlib.contextmanager
    def entered(self):
        """Moves this thread, and so the sockets and processes that it makes."""
        with contextlib.ExitStack() as stack:
            for kind in ("net", "uts"):
                home = stack.enter_context(open(f"/proc/thread-self/ns/{kind}"))
                with open(f"/proc/{self.pid}/ns/{kind}") as there:
                    _join(there)
                stack.callback(_join, home)
            yield

    def configure(self, *lines):
        with self.entered():
            command = [require_tool("ip"), "-batch", "-"]
            subprocess.run(command, input="\n".join(lines), text=True, check=True)

    def close(self):
        self._holder.kill()
        self._holder.communicate()


def _join(namespace):
    if _libc.setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")


class Network(contextlib.ExitStack):
    """`outside` is on the bridge too, and is no node."""

    def __init__(self, nodes):
        super().__init__()
        require_root()
        self.outside = self.enter_context(contextlib.closing(Namespace("outside", "10.77.0.254")))
        self.outside.configure(
            "link set lo up",
            "link add name switch type bridge",
            "address add 10.77.0.254/24 dev switch",
            "link set switch up",
        )
        self.nodes = [self._add(index) for index in range(nodes)]

    def _add(self, index):
        node = Namespace(f"node-{'abcdefgh'[index]}", f"10.77.0.{index + 1}")
        self.callback(node.close)
        self.outside.configure(
            f"link add name port{index} type veth peer name eth0 netns {node.pid}",
            f"link set port{index} master switch up",
        )
        node.configure("link set lo up", f"address add {node.ip}/24 dev eth0", "link set eth0 up")
        return node

    def start(self, node, command, env, log):
        """Starts a command that ends, with all its children, when the network is closed."""
        with node.entered(), open(log, "w") as output:
            process = subprocess.Popen(
                [str(word) for word in command],
                env={key: str(value) for key, value in {**os.environ, **env}.items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.callback(_end, process, log)
        return process


def _end(process, log):
    if process.poll() is None:  # torchrun gives its workers sessions of their own.
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    print(f"--- {log}\n{log.read_text()[-3000:]}")  # pytest shows it when the test fails.
