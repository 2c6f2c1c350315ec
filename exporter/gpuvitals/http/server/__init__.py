"""HTTP, WebSocket and the web UI."""
