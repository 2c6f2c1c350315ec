"""The fallbacks, on a Python whose `os` lacks the calls."""

import os
import select
import subprocess

import pytest

from gpuvitals.util import syscalls


def test_a_memory_file_holds_data_and_is_not_inherited(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)

    with open(syscalls.memfd_create("test"), "r+b", buffering=0) as file:
        file.write(b"kept")
        assert os.pread(file.fileno(), 9, 0) == b"kept"
        assert not os.get_inheritable(file.fileno())


def test_a_pid_descriptor_tells_when_the_process_ends(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        descriptor = syscalls.pidfd_open(process.pid)
        assert select.select([descriptor], [], [], 0)[0] == []

    assert select.select([descriptor], [], [], 30)[0] == [descriptor]
    os.close(descriptor)
    with pytest.raises(ProcessLookupError):
        syscalls.pidfd_open(process.pid)
