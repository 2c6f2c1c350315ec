"""One unary gRPC call over a Unix socket. grpcio and protobuf would add about 10 MiB more."""

import socket
import struct
import time
from urllib.parse import unquote

import h2.connection
import h2.events
import h2.exceptions
from h2.settings import SettingCodes

from gpuvitals.util.text import printable
from gpuvitals.workloads.background import source_error
from gpuvitals.workloads.model import SourceError

MAX_REPLY = 32 << 20
_PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.
_STREAM = 1


def call(path: str, method: str, timeout: float) -> bytes:
    """The reply to an empty request. Raises SourceError."""
    deadline = time.monotonic() + timeout
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(timeout)
            channel.connect(path)
            headers, body = _exchange(channel, _request(method), deadline)
    except OSError as error:
        raise source_error(error) from error
    except h2.exceptions.H2Error as error:
        raise SourceError("malformed", f"the answer is not HTTP/2: {error!r}") from error
    if (status := headers.get(b"grpc-status", b"none")) != b"0":
        message = unquote(printable(headers.get(b"grpc-message", b"")))
        raise SourceError("refused", f"gRPC status {printable(status)}: {message}")
    if len(body) < _PREFIX.size or _PREFIX.unpack_from(body) != (0, len(body) - _PREFIX.size):
        raise SourceError("malformed", "the answer is not one uncompressed message")
    return bytes(memoryview(body)[_PREFIX.size :])


def _request(method: str) -> h2.connection.H2Connection:
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    # A window past the size limit makes flow control needless.
    connection.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 2 * MAX_REPLY})
    connection.increment_flow_control_window(2 * MAX_REPLY)
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":authority": "localhost",
        ":path": method,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    connection.send_headers(_STREAM, list(headers.items()))
    connection.send_data(_STREAM, _PREFIX.pack(0, 0), end_stream=True)
    return connection


def _exchange(
    channel: socket.socket, connection: h2.connection.H2Connection, deadline: float
) -> tuple[dict[bytes, bytes], bytearray]:
    headers: dict[bytes, bytes] = {}
    body = bytearray()
    while (left := deadline - time.monotonic()) > 0:
        channel.settimeout(left)
        if outgoing := connection.data_to_send():
            channel.sendall(outgoing)
        if not (received := channel.recv(65_536)):
            raise ConnectionError("the connection was closed before the answer")
        for event in connection.receive_data(received):
            if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                headers.update(event.headers or ())
            elif isinstance(event, h2.events.DataReceived):
                body += event.data or b""
            elif isinstance(event, h2.events.StreamEnded):
                return headers, body
            elif isinstance(event, h2.events.StreamReset):
                raise SourceError("refused", "the call was reset")
        if len(body) > MAX_REPLY:
            raise SourceError("too_large", f"the answer is over {MAX_REPLY >> 20} MiB")
    raise TimeoutError("timed out")
