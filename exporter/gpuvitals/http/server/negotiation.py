"""Picks a format and an encoding from a request's Accept headers."""

import functools

from gpuvitals.collectors.encoder import OPENMETRICS, TEXT


@functools.lru_cache(maxsize=8)
def metrics_format(accept: str) -> str:
    weights = _weights(accept)
    openmetrics = weights.get("application/openmetrics-text", 0)
    return OPENMETRICS if openmetrics > 0 and openmetrics >= weights.get("text/plain", 0) else TEXT


@functools.lru_cache(maxsize=8)
def accepts_gzip(accept_encoding: str) -> bool:
    weights = _weights(accept_encoding)
    return weights.get("gzip", weights.get("*", 0)) > 0


def _weights(header: str) -> dict[str, float]:
    weights: dict[str, float] = {}
    for item in header.lower().split(","):
        name, *parameters = (part.strip() for part in item.split(";"))
        try:
            weight = next((float(p[2:]) for p in parameters if p.startswith("q=")), 1.0)
        except ValueError:
            continue
        weights[name] = max(weight, weights.get(name, 0))
    return weights
