"""PCI addresses. Everything that we show spells them as NVML does, so that they can be joined."""

import re

_ADDRESS = re.compile(r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]")


def is_address(text: str) -> bool:
    return bool(_ADDRESS.fullmatch(text))


def nvml_spelling(address: str) -> str:
    """Turns the kernel's 0000:3b:00.0 into 00000000:3B:00.0."""
    return address.upper().zfill(len("00000000:00:00.0"))
