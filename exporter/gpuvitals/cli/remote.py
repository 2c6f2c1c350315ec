"""The exporter that a command reads: the one at `--url`, or else this machine's."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from typing import Any

from gpuvitals.http.client import DEFAULT_TIMEOUT, Client, Network
from gpuvitals.settings import Settings
from gpuvitals.util.addresses import Address, parse_address
from gpuvitals.util.errors import UsageError

_LISTEN_ADDRESS = "GPUVITALS_WEB_LISTEN_ADDRESS"
_LOOPBACK_OF = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


class _Once(argparse.Action):
    def __call__(
        self, parser: object, namespace: argparse.Namespace, value: object, option: object = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "give it only once; one exporter is read at a time")
        setattr(namespace, self.dest, value)


def add_remote_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        action=_Once,
        help="The exporter to read, such as http://node-a:9477. Default: this machine's, at "
        f"{_LISTEN_ADDRESS} or else {Settings().listen_addresses[0]}.",
    )
    parser.add_argument(
        "--client.config.file",
        dest="client_config_file",
        metavar="FILE",
        default=os.environ.get("GPUVITALS_CLIENT_CONFIG_FILE") or None,
        help="CA and credentials. Credentials are sent only to a --url that you give.",
    )


class Remote:
    def __init__(self, args: argparse.Namespace, peers_allow: Iterable[Network] = ()) -> None:
        self.client = Client(args.client_config_file, peers_allow)
        self.given_by_user: bool = args.url is not None
        self.url = str(self.client.endpoint(args.url if self.given_by_user else _local_address()))

    def get(self, path: str, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """The JSON at `path`. Raises `client.FetchError`."""
        return self.client.get(self.url, path, given_by_user=self.given_by_user, timeout=timeout)


def _local_address() -> str:
    listed = os.environ.get(_LISTEN_ADDRESS, "").replace(",", " ").split()
    try:
        host, port = parse_address(listed[0]) if listed else Settings().listen_addresses[0]
    except ValueError as problem:
        raise UsageError(f"{_LISTEN_ADDRESS}: {problem}") from None
    return str(Address(_LOOPBACK_OF.get(host, host), port))
