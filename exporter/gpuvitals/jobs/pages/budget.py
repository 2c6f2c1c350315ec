"""Shares the node's pages, series and memory among tenants.

Anyone may use what is free. Once the node is over a limit, the tenant who uses the most of it
gives up a page, again and again. A tenant below an equal share thus never loses one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

from gpuvitals.jobs.pages.cost import Cost

K = TypeVar("K", bound=Hashable)


class Charge(NamedTuple):
    tenant: str  # A Kubernetes namespace, or else a uid.
    cost: Cost
    shared_series: Mapping[tuple[str, ...], int]  # A tenant pays once for each key.

    def alone(self) -> Cost:
        """The cost where no other page pays for the shared series."""
        return self.cost._replace(series=self.cost.series + sum(self.shared_series.values()))


class _Account(Generic[K]):
    def __init__(self) -> None:
        self.pages: dict[K, None] = {}  # In the order in which they came.
        self.used = [0] * len(Cost._fields)
        self.sharers: Counter[tuple[str, ...]] = Counter()


class Budget(Generic[K]):
    def __init__(self, limits: Cost) -> None:
        self.limits = limits
        self._charges: dict[K, Charge] = {}
        self._accounts: dict[str, _Account[K]] = {}
        self._used = [0] * len(Cost._fields)

    @property
    def used(self) -> Cost:
        return Cost(*self._used)

    def charge(self, page: K, charge: Charge) -> None:
        """Replaces the page's earlier charge."""
        earlier = self._charges.get(page)
        if earlier is not None and earlier.tenant != charge.tenant:
            self.release(page)
            earlier = None
        if charge.tenant not in self._accounts:
            self._accounts[charge.tenant] = _Account()
        self._accounts[charge.tenant].pages[page] = None
        self._charges[page] = charge
        if charge != earlier:
            self._book(charge, 1)
            if earlier is not None:
                self._book(earlier, -1)

    def release(self, page: K) -> Charge:
        charge = self._charges.pop(page)
        self._book(charge, -1)
        account = self._accounts[charge.tenant]
        del account.pages[page]
        if not account.pages:
            del self._accounts[charge.tenant]
        return charge

    def pages_of(self, tenant: str) -> list[K]:
        return list(self._accounts[tenant].pages) if tenant in self._accounts else []

    def excess(self) -> tuple[str, str] | None:
        """A field of `Cost` that is over its limit, and the tenant who must give up a page."""
        for index, limit in enumerate(self.limits):
            if self._used[index] > limit:
                return Cost._fields[index], self._largest(index)
        return None

    def admits(self, tenant: str, cost: Cost) -> bool:
        """Whether a new page would fit, or another tenant would have to make room for it."""
        for index, limit in enumerate(self.limits):
            if self._used[index] + cost[index] > limit:
                own = self._accounts[tenant].used[index] if tenant in self._accounts else 0
                most = max((each.used[index] for each in self._accounts.values()), default=0)
                if own + cost[index] >= most:
                    return False
        return True

    def _largest(self, index: int) -> str:
        """Of two that use as much, the later to come gives way."""
        return max(reversed(self._accounts), key=lambda name: self._accounts[name].used[index])

    def _book(self, charge: Charge, sign: int) -> None:
        account, shared = self._accounts[charge.tenant], 0
        for key, series in charge.shared_series.items():
            before = account.sharers.pop(key, 0)
            if after := before + sign:
                account.sharers[key] = after
            shared += 0 if before and after else series
        for index, amount in enumerate(charge.cost._replace(series=charge.cost.series + shared)):
            account.used[index] += sign * amount
            self._used[index] += sign * amount
