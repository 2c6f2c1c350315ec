"""Makes text from outside (process, pod, job and GPU names) safe to show anywhere."""

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def printable(text: str | bytes, limit: int = 256) -> str:
    """At most `limit` characters of valid Unicode, with no control or direction codes."""
    if isinstance(text, bytes):
        text = text[: 4 * limit].decode("utf-8", "replace")
    text = text[:limit]
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _REPLACEMENT for char in text)
