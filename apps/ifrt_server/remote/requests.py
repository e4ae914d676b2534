"""The requests of one worker, in the server's books."""

import time

import ifrt_py as ifrt
from ifrt_py import extend
from ifrt_remote import messages

MAX_OPEN = 65_536


class Requests:
    """Each is open from its first call until its worker says how it ended, or goes away."""

    def __init__(self) -> None:
        self._open: dict[int, ifrt.Request] = {}

    def __len__(self) -> int:
        return len(self._open)

    def has(self, member: messages.Member) -> bool:
        return member.request_id in self._open

    def of(self, member: messages.Member, options: ifrt.CustomOptions) -> ifrt.Request:
        if (request := self._open.get(member.request_id)) is None:
            began = min(member.began_ns, time.monotonic_ns())
            request = ifrt.Request.of_another_process(member.request_id, options, began)
            if member.ends == "when told":
                self._make_room()
                self._open[member.request_id] = request
        return request

    def end(self, told: messages.Ended) -> None:
        fields = {name: getattr(told, name) for name in told.__struct_fields__}
        fields["custom_options"] = ifrt.CustomOptions(told.custom_options)
        end = extend.RequestEnd(**fields)
        if (request := self._open.pop(end.request_id, None)) is None:  # it is a revision
            began = min(max(end.start_ns - extend.epoch_offset(), 0), time.monotonic_ns())
            request = ifrt.Request.of_another_process(end.request_id, end.custom_options, began)
        request.end_as_told(end)

    def forget(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            self._open.pop(request_id, None)

    def end_all(self) -> None:
        while self._open:
            self._open.popitem()[1].end(worker_gone())

    def _make_room(self) -> None:
        if len(self._open) >= MAX_OPEN:
            oldest = self._open.pop(next(iter(self._open)))
            oldest.end(ifrt.CancelledError(f"its worker has begun {MAX_OPEN:,} others since"))


def worker_gone() -> ifrt.Error:
    return ifrt.CancelledError("its worker went away before it had ended")
