"""Names and labels of pods, from a small HTTPS server. The cluster tests use a real API server."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest

from gpuvitals.cli.main import main
from gpuvitals.probe.workload import from_environment
from gpuvitals.workloads import api_server, pod_metadata
from gpuvitals.workloads.model import REMEDIES, UP, Owner, Workload
from gpuvitals.workloads.pod_metadata import PodMetadata, workload_of
from tests.support.certificates import Authority
from tests.support.pod_kinds import POD_KINDS, controlled_by
from tests.support.waiting import eventually

TRAINER = Owner("ml", "train-0", "main", pod_uid="1")
LABELS = {"team": "vision", "example.com/queue": "", "private": "x"}
POD = {"metadata": {"uid": "1", "labels": LABELS, **controlled_by("Job", "train")}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        status, body = self.server.answer
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue("server", "127.0.0.1"))
    (tmp_path / "token").write_text("secret\n")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.answer, server.asked = (200, POD), []
        monkeypatch.setattr(api_server, "SERVICE_ACCOUNT", tmp_path)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pods(server):
    pods = PodMetadata(["team", "absent", "example.com/queue"], period=0.01)
    pods.describe(TRAINER)
    yield pods
    pods.close()


@pytest.mark.parametrize(("metadata", "expected"), POD_KINDS.values(), ids=POD_KINDS)
def test_a_pod_is_named_after_the_object_that_its_user_made(metadata, expected):
    workload = workload_of("ml", msgspec.convert(metadata, api_server.Metadata))
    kind, _, name = expected.partition("/")
    assert workload == (Workload(kind, f"ml/{name}", name, "ml") if expected else None)


def test_a_pod_is_asked_for_once_and_only_allowed_labels_are_kept(server, pods):
    eventually(lambda: pods.state() == UP)
    described = pods.describe(TRAINER)
    assert described.labels == (("example.com/queue", ""), ("team", "vision"))
    assert described.workload.id == "ml/train"
    path = "/api/v1/namespaces/ml/pods/train-0?resourceVersion=0"
    assert server.asked == [(path, "Bearer secret")]


def test_a_new_pod_of_the_same_name_lends_the_old_one_nothing(server, pods):
    server.answer = 200, {"metadata": {**POD["metadata"], "uid": "2"}}
    eventually(lambda: pods.state() == UP)
    assert pods.describe(TRAINER).labels == ()


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((404, {}), ""),
        ((403, {}), "forbidden"),
        ((500, {}), "refused"),
        ((200, b"<html>"), "malformed"),
        ((200, {"metadata": {"labels": {"team": 1}}}), "malformed"),
        ((200, b" " * ((2 << 20) + 1)), "too_large"),
    ],
    ids=range(6),
)
def test_a_bad_answer_is_named_and_costs_no_label(server, pods, monkeypatch, answer, reason):
    eventually(lambda: pods.state() == UP)
    server.answer = answer
    monkeypatch.setattr(pod_metadata, "_FRESH_FOR", 0)
    eventually(lambda: len(server.asked) > 2 and pods.state().reason == reason)
    assert ("team", "vision") in pods.describe(TRAINER).labels


def test_a_missing_right_shows_before_any_pod_has_a_gpu(server):
    server.answer = 403, {}
    pods = PodMetadata([], period=60)
    assert eventually(lambda: pods.state().reason == "forbidden")
    pods.close()


def test_a_server_of_another_authority_gets_no_token(server, pods, tmp_path):
    Authority(tmp_path)  # This replaces ca.crt.
    eventually(lambda: pods.state().reason == "api_unreachable")
    assert server.asked == []


def test_outside_a_pod_the_source_says_what_it_lacks(attributor, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert "api_server" not in attributor().attribute([]).sources
    state = attributor(pod_labels=("team",)).attribute([]).sources["api_server"]
    assert "token" in REMEDIES[state.reason]


def test_a_label_with_its_value_is_refused_as_a_key(capsys):
    assert main(["serve", "--kubernetes.pod-label=team=vision"]) == 2
    assert "'team=vision' is not the key of a label" in capsys.readouterr().err


def test_the_probe_takes_the_policys_name_unless_slurm_runs_in_the_pod():
    environ = {"GPUVITALS_WORKLOAD": "JobSet/llama"}
    assert from_environment(environ) == {"kind": "JobSet", "name": "llama"}
    assert from_environment(environ | {"SLURM_JOB_ID": "7"})["kind"] == "slurm"
    assert from_environment({"GPUVITALS_WORKLOAD": "Job/"}) is None
