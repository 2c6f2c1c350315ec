"""Counts, in a scrape of the demo, the series that a node, a GPU, a port and a rank cost."""

import logging
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from gpuvitals.collectors.scrape import LEAN_COLLECTORS, Scraper, enabled_collectors
from gpuvitals.demo.assembly import demo_sampler
from gpuvitals.settings import Settings

RULES = Path(__file__).resolve().parents[1] / "deploy/prometheus/rules"
LEAN = Settings(collector_set="lean")

INTRODUCTION = """\
Counted in `gpuvitals demo`: H100s with one process each, InfiniBand ports, and ranks with one
process group and three kinds of collective. Faults, MIG instances and more groups add to these."""

_SUBJECTS = {
    "node": "The exporter and its node",
    "gpu": "Each GPU",
    "port": "Each RDMA port",
    "job": "Each job, on each of its nodes at most",
    "rank": "Each rank",
}
_ONLY_WITH_A_FAULT = re.compile(r"gpuvitals_(node_fault|\w*health_reason|job_culprit)_info")


def rows():
    logging.disable(logging.WARNING)  # The demo logs its staged faults.
    with demo_sampler(Settings()) as sampler:
        sampler.wait_ready()
        snapshot = sampler.latest
    logging.disable(logging.NOTSET)
    counts = [_counts(snapshot, settings) for settings in (Settings(), LEAN)]
    totals = (n["node"] + n["job"] + 8 * (n["gpu"] + n["port"] + n["rank"]) for n in counts)
    return [
        *((text, *(str(each[subject]) for each in counts)) for subject, text in _SUBJECTS.items()),
        ("A node of 8 GPUs, ports and ranks", *(f"{total:,}" for total in totals)),
    ]


def about_lean():
    kept = ", ".join(f"`{name}`" for name in LEAN_COLLECTORS)
    silent = ", ".join(f"`{rule['alert']}`" for rule in alerts_without_data(LEAN))
    return (
        f"`--collector-set=lean` keeps only {kept}. The JSON, `why` and reports lose nothing. "
        f"Panels of the other collectors are empty, and these alerts lack data: {silent}."
    )


def alerts_without_data(settings):
    def declared(settings):
        return {each.name for kind in enabled_collectors(settings) for each in kind.declared}

    lost = declared(replace(settings, collector_set="full")) - declared(settings)
    return [
        rule
        for path in sorted(RULES.glob("*.yml"))
        for group in yaml.safe_load(path.read_text())["groups"]
        for rule in group["rules"]
        if "alert" in rule
        and any(re.search(rf"{name}(_sum|_count|_bucket)?\b", rule["expr"]) for name in lost)
    ]


def _counts(snapshot, settings):
    """The first GPU, port and rank have no staged fault, and stand for the others."""
    gpu, port = snapshot.devices[0], snapshot.node.ports[0].reading
    first = {
        "rank": ("rank", "0"),
        "device": ("port", port.device),
        "gpu": ("gpu", "0"),
    }
    by_address = {gpu.pci_bus_id: "gpu", port.pci_bus_id: "port"}
    text = Scraper(settings, enabled_collectors(settings)).render(snapshot, False).decode()
    counts = Counter()
    for family in text_string_to_metric_families(text):
        for sample in () if _ONLY_WITH_A_FAULT.fullmatch(family.name) else family.samples:
            labels = sample.labels
            if label := next((label for label in first if label in labels), None):
                subject, value = first[label]
                counts[subject] += labels[label] == value
            elif "pci_bus_id" in labels:
                counts[by_address.get(labels["pci_bus_id"])] += 1
            else:
                counts["job" if "job_id" in labels else "node"] += 1
    return counts
