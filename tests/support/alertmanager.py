"""A real Alertmanager on loopback, which sends every alert to a webhook that keeps it."""

import contextlib
import http.server
import json
import subprocess
import threading

import yaml

from tests.support.exporter import fetch
from tests.support.tools import free_port, require_tool
from tests.support.waiting import eventually


class Alertmanager(contextlib.ExitStack):
    """Give Prometheus `prometheus_config`. `notified` has the alerts that reached a person."""

    def __init__(self, folder):
        super().__init__()
        program = require_tool("prometheus-alertmanager")
        self.notified = []
        address = f"127.0.0.1:{free_port()}"
        targets = {"static_configs": [{"targets": [address]}]}
        self.prometheus_config = {"alerting": {"alertmanagers": [targets]}}
        config = {
            "route": {"receiver": "pager", "group_by": ["..."], "group_wait": "0s"},
            "receivers": [{"name": "pager", "webhook_configs": [{"url": self._serve_webhook()}]}],
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "alertmanager.yml").write_text(yaml.safe_dump(config))
        with (folder / "alertmanager.log").open("w") as log:
            process = subprocess.Popen(
                [
                    program,
                    f"--config.file={folder}/alertmanager.yml",
                    f"--storage.path={folder}/data",
                    f"--web.listen-address={address}",
                    "--cluster.listen-address=",
                ],
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        try:
            eventually(lambda: fetch(f"http://{address}/-/ready"))
        except BaseException:
            self.close()
            raise

    def _serve_webhook(self):
        notified = self.notified

        class Webhook(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                notified.extend(one for one in body["alerts"] if one["status"] == "firing")
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        server = self.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Webhook))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/"
