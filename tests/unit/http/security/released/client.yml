# A client configuration that the first release loads.
basic_auth:
  username: 007
  password_file: password
authorization: ~
follow_redirects: no
tls_config:
  ca_file: ca.crt
  cert_file: client.crt
  key_file: client.key
  server_name: gpuvitals
