"""Where to meet: the store that a URL, the job itself or the environment names."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Union
from urllib.parse import unquote, urlsplit

from .. import torch_compat

URL_VARIABLE = "GPUVITALS_RENDEZVOUS"
_FORMS = "expected tcp://HOST:PORT, env:// or file:///SHARED/PATH"
# These set the variables of env:// for the processes that they start.
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate.commands.launch", "deepspeed", "fabric", "tune"),
}


class TcpTarget(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"tcp://{join_address(self.host, self.port)}"


class FileTarget(NamedTuple):
    path: str

    def __str__(self) -> str:
        return f"file://{self.path}"


Target = Union[TcpTarget, FileTarget]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_launcher(command: Sequence[str]) -> bool:
    return any(os.path.basename(word) in _LAUNCHERS for word in command)


def check(url: str | None, environ: Mapping[str, str], command: Sequence[str] = ()) -> None:
    """Raises ValueError, in one line, if `command` could not meet at `url`."""
    url = url or environ.get(URL_VARIABLE)
    if not url:
        return
    if _is_env(url):
        if not is_launcher(command):
            _check_variables(environ)
        return
    target = parse(url, environ)
    if isinstance(target, FileTarget):
        folder = target.path if os.path.isdir(target.path) else os.path.dirname(target.path)
        if not os.path.isdir(folder):
            raise ValueError(f"rendezvous {url!r}: the directory {folder!r} does not exist")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise ValueError(f"rendezvous {url!r}: the directory {folder!r} is not writable")


def parse(url: str, environ: Mapping[str, str]) -> Target:
    if _is_env(url):
        _require(environ, ("MASTER_ADDR", "MASTER_PORT"))
        port = _number(environ, "MASTER_PORT", 1, 65535)
        return TcpTarget(environ["MASTER_ADDR"].strip("[]"), port)
    try:
        return _parse_url(url)
    except ValueError as error:
        raise ValueError(f"rendezvous {url[:200]!r}: {error}") from None


def _is_env(url: str) -> bool:
    return url.partition("?")[0].lower() in ("env", "env://")


def _parse_url(url: str) -> Target:
    if len(url) > 4096 or not url.isprintable():
        raise ValueError("too long, or holds a control character")
    parts = urlsplit(url)
    if parts.scheme == "file":
        path = unquote(parts.path).rstrip("/")
        if parts.netloc not in ("", "localhost") or not path.startswith("/") or "\0" in path:
            raise ValueError("the path must be absolute, as in file:///shared/path")
        return FileTarget(path)
    if parts.scheme != "tcp" or parts.path not in ("", "/") or "@" in parts.netloc:
        raise ValueError(_FORMS)
    if not parts.hostname or " " in parts.hostname:
        raise ValueError("no valid host; expected tcp://HOST:PORT")
    try:
        port = parts.port
    except ValueError:
        port = None
    if not port:
        raise ValueError("no port from 1 to 65535; expected tcp://HOST:PORT")
    return TcpTarget(parts.hostname, port)


def _check_variables(environ: Mapping[str, str]) -> None:
    _require(environ, ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"))
    _number(environ, "MASTER_PORT", 1, 65535)
    _number(environ, "RANK", 0, _number(environ, "WORLD_SIZE", 1, 2**31) - 1)


def _require(environ: Mapping[str, str], names: Sequence[str]) -> None:
    missing = [name for name in names if not environ.get(name)]
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        raise ValueError(f"rendezvous env:// needs {', '.join(missing)}, which {verb} not set")


def _number(environ: Mapping[str, str], name: str, lowest: int, highest: int) -> int:
    text = environ[name].strip()
    if not (text.isdecimal() and len(text) < 12 and lowest <= int(text) <= highest):
        raise ValueError(
            f"rendezvous env://: {name} is {text[:40]!r}, not a number from {lowest} to {highest}"
        )
    return int(text)


def has_process_group() -> bool:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d is not None and bool(c10d.is_initialized())


def job_target() -> Target | None:
    """The store behind the job's default process group, once it has one."""
    try:
        return _target_of(torch_compat.default_store())
    except Exception:  # No process group yet, a store of another kind, or a changed internal.
        return None


def meeting_place(init_method: str | None, store: Any, environ: Mapping[str, str]) -> Target | None:
    """Where `init_process_group` with these arguments is going to have its store."""
    try:
        return parse(init_method or "env://", environ) if store is None else _target_of(store)
    except Exception:  # torch will refuse it too, or it is a store of another kind.
        return None


def _target_of(store: Any) -> Target:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return TcpTarget(store.host, store.port)
    return FileTarget(os.path.abspath(store.path))
