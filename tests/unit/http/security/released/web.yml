# A web configuration that the first release loads.
tls_server_config:
  cert_file: server.crt
  key_file: "server.key"
  client_auth_type: RequireAndVerifyClientCert
  client_ca_file: ca.crt
  client_allowed_sans:
    - prometheus.example
  min_version: TLS13
  prefer_server_cipher_suites: &switch Yes
http_server_config:
  http2: &switch off
  headers: {X-Frame-Options: deny}
rate_limit:
  interval: 500us1.5s
  burst: 20
basic_auth_users:
  zoë: $2b$04$4o764YRVXSEhcT2TrDqlVuC0L0/5UQ./vet267H5xNMaNGlOrr9sq
