"""Why a page is skipped."""

from typing import Literal, get_args

Reason = Literal[
    "corrupt",
    "truncated",
    "oversized",
    "linked",
    "not_a_file",
    "newer_version",
    "unreadable",
    "limit",
    "evicted",
    "conflict",
    "undeletable",
]
REASONS: tuple[Reason, ...] = get_args(Reason)


class PageError(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason: Reason = reason
