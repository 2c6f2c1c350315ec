"""A real Prometheus that finds its targets through the node's API server."""

import contextlib
import os
import re

import pytest

from tests.integration.cluster.node import PINNED_TOOLS
from tests.support.prometheus import Prometheus
from tests.support.tools import unavailable


@contextlib.contextmanager
def discovering_prometheus(node, folder, job):
    """Scrapes one `job` of a Prometheus configuration. Gives the function that queries it."""
    if not (PINNED_TOOLS / "prometheus").exists():
        unavailable("no Prometheus with Kubernetes discovery (see scripts/install-tools)")
    job["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(node.kubeconfig)

    def query(expression):
        with node.sandbox.network():
            return server.query(expression)

    with contextlib.ExitStack() as stack:
        with node.sandbox.network(), pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", str(PINNED_TOOLS), prepend=os.pathsep)
            server = stack.enter_context(Prometheus(folder, config={"scrape_configs": [job]}))
        yield query


def scrape_job_of(monitor):
    """A ServiceMonitor as a scrape job, with the target labels that the Operator would add."""
    [endpoint] = monitor["spec"]["endpoints"]
    kept = {"endpoint_port_name": endpoint["port"]}
    for label, value in monitor["spec"]["selector"]["matchLabels"].items():
        kept["service_label_" + re.sub(r"\W", "_", label)] = value
    added = {"namespace": "namespace", "pod": "pod_name", "container": "pod_container_name"}
    rules = [
        {"action": "keep", "source_labels": [f"__meta_kubernetes_{source}"], "regex": value}
        for source, value in kept.items()
    ]
    rules += [
        {"source_labels": [f"__meta_kubernetes_{source}"], "target_label": label}
        for label, source in added.items()
    ]
    rules += [
        {key.replace("Label", "_label"): value for key, value in rule.items()}
        for rule in endpoint["relabelings"]
    ]
    namespaces = {"names": [monitor["metadata"]["namespace"]]}
    return {
        "job_name": "service-monitor",
        "kubernetes_sd_configs": [{"role": "endpoints", "namespaces": namespaces}],
        "relabel_configs": rules,
    }
