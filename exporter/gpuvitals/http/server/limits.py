"""What a client may take of the server. docs/http.md repeats these for users."""

MAX_CONNECTIONS = 256
# Every node of a job asks the gatherer. If it kept all their connections, they would evict its
# other clients, so past this many connections another exporter's is closed after one response.
MAX_CONNECTIONS_TO_KEEP_PEERS = 32
MAX_WEBSOCKETS = 128
MAX_REQUEST_BYTES = 16 * 1024
SECONDS_TO_SEND_REQUEST = 10.0
SECONDS_TO_TAKE_RESPONSE = 30.0
SECONDS_TO_DISCARD = 1.0  # The rest of a refused request is read and dropped for this long.
SECONDS_IDLE = 150.0
