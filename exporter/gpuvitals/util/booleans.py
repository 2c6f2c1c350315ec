"""Booleans, as flags, YAML files and dcgm-exporter's variables spell them."""

TRUE = ("true", "t", "yes", "on", "1")
FALSE = ("false", "f", "no", "off", "0")


def parse_boolean(text: str) -> bool:
    if text.lower() not in TRUE + FALSE:
        raise ValueError(f"{text!r} is neither true nor false")
    return text.lower() in TRUE
