"""Gets a pod's metadata from the Kubernetes API server, as the exporter's service account."""

import os
import ssl
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec import Struct

from gpuvitals.workloads.model import SourceError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT = 5.0
_MAX_BYTES = 2 << 20
# This leaves out the pod's spec, whose variables can hold secrets.
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


class OwnerReference(Struct):
    kind: str
    name: str
    controller: bool = False


class Metadata(Struct, rename="camel"):
    uid: str = ""
    labels: dict[str, str] = {}
    owner_references: list[OwnerReference] = []


class _Pod(Struct):
    metadata: Metadata


def get_pod(namespace: str, name: str) -> Metadata | None:
    """Returns None if there is no such pod. Raises SourceError."""
    path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}"
    try:
        status, body = _get(f"{path}?resourceVersion=0")  # From the server's cache, not etcd.
    except (OSError, HTTPException) as error:
        raise SourceError("api_unreachable", error) from None
    if status == 404:
        return None
    if status != 200:
        reason = "forbidden" if status in (401, 403) else "refused"
        raise SourceError(reason, f"status {status} for the pod {namespace}/{name}")
    if len(body) > _MAX_BYTES:
        raise SourceError("too_large", f"the pod {namespace}/{name}")
    try:
        return msgspec.json.decode(body, type=_Pod).metadata
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise SourceError("malformed", error) from None


def _get(path: str) -> tuple[int, bytes]:
    try:
        host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
        token = (SERVICE_ACCOUNT / "token").read_text().strip()  # The kubelet renews it.
        context = ssl.create_default_context(cafile=SERVICE_ACCOUNT / "ca.crt")
        connection = HTTPSConnection(host, int(port), timeout=_TIMEOUT, context=context)
    except (KeyError, OSError, ValueError) as error:
        raise SourceError("no_service_account", repr(error)) from None
    try:
        headers = {"Authorization": f"Bearer {token}", "Accept": _METADATA_ONLY}
        connection.request("GET", path, headers={**headers, "User-Agent": "gpuvitals"})
        response = connection.getresponse()
        return response.status, response.read(_MAX_BYTES + 1)
    finally:
        connection.close()
