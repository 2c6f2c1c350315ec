"""Turns the text of a flag into its value. Each parser raises ValueError with the cause."""

import os
import re
import stat
from collections.abc import Callable

from gpuvitals.util.durations import parse_duration


def duration(shortest: str, longest: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        seconds = parse_duration(text)
        if not parse_duration(shortest) <= seconds <= parse_duration(longest):
            raise ValueError(f"{text} is not between {shortest} and {longest}")
        return seconds

    return parse


def auto_or_duration(text: str) -> float | None:
    return None if text == "auto" else duration("100ms", "1w")(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def auto_or_count(text: str) -> int | None:
    if not re.fullmatch("auto|[0-9]{1,3}", text):
        raise ValueError(f"{text!r} is not auto or a whole number from 0 to 999")
    return None if text == "auto" else int(text)


def rdma_ports(text: str) -> str:
    if not re.fullmatch(r"[^\s/:]+(:[^\s/:]+)?", text):
        raise ValueError(f"{text!r} is not a device or a port, such as mlx5_3 or mlx5_3:1")
    return text


def label_key(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", text, re.A):
        raise ValueError(f"{text!r} is not the key of a label, such as team or example.com/team")
    return text


def path(text: str) -> str:
    if not text:
        raise ValueError("the path is empty")
    return os.path.abspath(text)


def folder(text: str) -> str:
    if not os.path.isdir(text):
        raise ValueError(f"{text!r} is not a folder")
    return path(text)


def present_or_future_folder(text: str) -> str:
    return folder(text) if os.path.exists(text) else path(text)


def readable_file(text: str) -> str:
    try:
        if stat.S_ISFIFO(os.stat(text).st_mode):  # Opening it would wait for a writer.
            raise ValueError(f"{text!r} is a pipe, not a regular file")
        with open(text, "rb"):
            return path(text)
    except OSError as error:
        raise ValueError(f"cannot read {text!r}: {str(error.strerror).lower()}") from None


def network(text: str) -> object:
    from ipaddress import ip_network

    try:
        return ip_network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is not a network such as 10.0.0.0/8") from None


def origin(text: str) -> str:
    scheme, _, host = text.lower().rstrip("/").partition("://")
    if scheme not in ("http", "https") or not host or "/" in host:
        raise ValueError(f"{text!r} is not an origin such as https://gpus.example.org")
    return f"{scheme}://{host}"
