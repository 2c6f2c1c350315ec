"""The HTTP server and client, TLS, and their configuration files."""
