"""What a client may take of the server. docs/http.md repeats these for users."""

MAX_CONNECTIONS = 256
MAX_WEBSOCKETS = 128
MAX_REQUEST_BYTES = 16 * 1024
SECONDS_TO_SEND_REQUEST = 10.0
SECONDS_TO_TAKE_RESPONSE = 30.0
SECONDS_TO_DISCARD = 1.0  # The rest of a request that was refused.
SECONDS_IDLE = 150.0
