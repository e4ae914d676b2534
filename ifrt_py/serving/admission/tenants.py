"""One queue's waiting requests by tenant, under a `FairShare`."""

from collections.abc import Sequence
from typing import Generic

from ifrt_py.serving.admission.backlog import SortedRequests
from ifrt_py.serving.admission.fair_share import Account, FairShare, Lane
from ifrt_py.serving.admission.queued_request import Queued


class Tenants(Generic[Queued]):
    """Says which tenant goes next and which loses a request in a full queue, and charges them."""

    def __init__(self, fair: FairShare, devices: Sequence[str]) -> None:
        self._accounts, self._lane = fair._accounts, Lane(frozenset(devices))
        self._account_of: dict[int, Account] = {}
        self._lines: dict[Account, SortedRequests[Queued]] = {}

    def open(self, request: Queued) -> None:
        """Finds the tenant of a request that has been submitted."""
        self._account_of[request.id] = self._accounts.open(request.request.custom_options)

    def close(self, request: Queued) -> None:
        """The request has ended, or was refused."""
        if (account := self._account_of.pop(request.id, None)) is not None:
            self._accounts.close(account)

    def add(self, request: Queued) -> None:
        """The request has begun to wait."""
        if (account := self._account_of[request.id]) not in self._lines:
            self._lines[account] = SortedRequests(lambda request: request.rank)
        self._lines[account].add(request)
        self._note_first(account)

    def discard(self, request: Queued) -> None:
        """The request no longer waits."""
        if (account := self._account_of.get(request.id)) in self._lines:
            self._lines[account].discard(request)
            self._note_first(account)

    def lines(self) -> list[SortedRequests[Queued]]:
        """Each tenant's waiting requests. The tenant that has used the device least comes first."""
        return [self._lines[account] for account in sorted(self._lines, key=lambda a: a.used)]

    def to_displace(self, request: Queued) -> Queued | None:
        """A request to refuse so that `request` fits in a full queue, if that is fair.

        It is the last of the tenant with the most waiting, if that would still have no fewer.
        """

        def waiting(account: Account, more: int = 0) -> float:
            return (len(self._lines.get(account, ())) + more) / account.weight

        own, largest = self._account_of[request.id], max(self._lines, key=waiting, default=None)
        if largest is None or len(self._lines[largest]) < 2:
            return None
        is_fair = own not in self._lines or waiting(own, 1) <= waiting(largest, -1)
        return self._lines[largest].last() if is_fair else None

    def is_ahead(self, request: Queued) -> bool:
        """Whether another queue is using the devices for a tenant that has had less."""
        return self._accounts.is_ahead(self._lane, self._account_of[request.id])

    def begin_charge(self, requests: Sequence[Queued]) -> None:
        """Starts to charge their tenants for one execution."""
        sizes = [(self._account_of[each.id], each.request.weight) for each in requests]
        self._accounts.launch(self._lane, id(requests), sizes)

    def end_charge(self, requests: Sequence[Queued]) -> None:
        """Takes the very list that `begin_charge` was given."""
        self._accounts.finish(self._lane, id(requests))

    def _note_first(self, account: Account) -> None:
        if (first := self._lines[account].first()) is None:
            del self._lines[account], self._lane.waiting[account]
        else:
            self._lane.waiting[account] = first.rank
