"""The chart, installed on the node with the stand-in driver mounted in."""

import json

import yaml

from tests.integration.cluster import images
from tests.integration.cluster.node import until
from tests.support.exporter import Metrics, fetch
from tests.support.tools import ROOT

CHART = ROOT / "deploy/helm/gpuvitals"
PLATFORMS = ROOT / "deploy/helm/platforms"


class Release:
    def __init__(self, node, driver, name, namespace, **values):
        self.node, self.name, self.namespace = node, name, namespace
        repository, tag = images.EXPORTER.split(":")
        self.values = {
            "fullnameOverride": name,
            "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
            "readinessProbe": {"periodSeconds": 1},
            "extraEnv": [{"name": "LD_LIBRARY_PATH", "value": "/driver"}],
            "extraVolumes": [{"name": "driver", "hostPath": {"path": str(driver.folder)}}],
            "extraVolumeMounts": [{"name": "driver", "mountPath": "/driver"}],
            **values,
        }

    def install(self, **changes):
        self.values |= changes
        arguments = ["--install", self.name, CHART, "-n", self.namespace, "--values=-"]
        self.node.helm("upgrade", *arguments, input=yaml.safe_dump(self.values))
        return self

    def uninstall(self):
        self.node.helm("uninstall", self.name, "-n", self.namespace)

    def wait(self):
        """Until the rollout is complete. Sets `pod` and `address`."""
        rollout = ["rollout", "status", f"daemonset/{self.name}", "--timeout=120s"]
        self.node.kubectl("-n", self.namespace, *rollout)
        self.pod = until(self._ready_pod)
        self.address = f"{self.pod['status']['podIP']}:{self.values.get('port', 9477)}"
        return self

    def _ready_pod(self):
        pod = self._current_pod()
        return pod["status"]["containerStatuses"][0]["ready"] and pod

    def _current_pod(self):
        selector = f"--selector=app.kubernetes.io/instance={self.name}"
        pods = self.node.get("-n", self.namespace, "pods", selector)["items"]
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]][0]  # noqa: RUF015

    def restarts(self):
        return self._current_pod()["status"]["containerStatuses"][0]["restartCount"]

    def execute(self, *command):
        name = self.pod["metadata"]["name"]
        return self.node.try_kubectl("-n", self.namespace, "exec", name, "--", *command)

    def get(self, path):
        with self.node.sandbox.network():
            return fetch(f"http://{self.address}{path}")

    def json(self, path="/json"):
        return json.loads(self.get(path))

    def metrics(self):
        return Metrics(self.get("/metrics").decode())
