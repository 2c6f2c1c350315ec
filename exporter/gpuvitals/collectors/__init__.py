"""One module per collector: a snapshot goes in, metric families come out.

Each class can be imported from here and registered in any `prometheus_client` registry.
"""

import functools
import importlib
import os

from gpuvitals.collectors.base import SnapshotCollector


@functools.cache
def collector_classes() -> dict[str, type[SnapshotCollector]]:
    """Every collector in this package, by name."""
    modules = [
        importlib.import_module(f"{__name__}.{file.removesuffix('.py')}")
        for file in os.listdir(os.path.dirname(__file__))
        if file.endswith(".py") and not file.startswith(("_", "scrape", "encoder"))
    ] + [importlib.import_module(f"{__name__}.dcgm.collector")]
    found = {
        member.name: member
        for module in modules
        for member in vars(module).values()
        if isinstance(member, type)
        and SnapshotCollector in member.__mro__
        and hasattr(member, "name")
    }
    return dict(sorted(found.items()))


def __getattr__(name: str) -> type[SnapshotCollector]:
    if name.endswith("Collector"):
        for collector in collector_classes().values():
            if collector.__name__ == name:
                return collector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
