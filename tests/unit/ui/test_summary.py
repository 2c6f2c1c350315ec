"""The closing lines of a job whose other node has already left."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpuvitals.launcher.closing import closing_jobs
from gpuvitals.launcher.final_report import keep_reports
from gpuvitals.settings import Settings
from gpuvitals.ui.summary import describe
from gpuvitals.util.addresses import Address

WHOLE_STORY = {"state": "failed", "ranks": [1], "summary": "rank 1 ran out of memory"}


def closing_text(bench, snapshot):
    class Exporter(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(snapshot).encode())

    bench.rank(world_size=2, run_id="ours").step().finish(1, "RuntimeError")
    with HTTPServer(("127.0.0.1", 0), Exporter) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        settings = Settings(listen_addresses=(Address(*server.server_address),))
        jobs = closing_jobs(settings, str(bench.folder), "ours", may_linger=False)
    return "\n".join(describe(jobs, blame=True, reports=keep_reports(jobs, settings)))


def test_the_verdict_is_that_of_the_exporter_which_heard_the_other_node(bench):
    text = closing_text(bench, {"jobs": [{"job_id": "job", "verdict": WHOLE_STORY}]})
    assert "rank 1 ran out of memory" in text
    assert "RuntimeError" not in text


@pytest.mark.parametrize(
    "snapshot",
    [
        {"jobs": [{"job_id": "another", "verdict": WHOLE_STORY}]},
        {"jobs": [{"job_id": "job", "verdict": {**WHOLE_STORY, "state": "hung"}}]},
        ["no", "snapshot"],
    ],
)
def test_what_this_node_saw_stands_when_the_exporter_knows_no_better(bench, snapshot):
    assert "RuntimeError" in closing_text(bench, snapshot)
