"""Reads the times that people type for `--since` and `--until`."""

import contextlib
import datetime
import re
from typing import Literal

import attrs

from ifrt_profiling.text import clock_text
from ifrt_py import InvalidArgumentError

_DAY_NS = 86_400 * 10**9
_UNITS = {
    r"ms|msecs?|milliseconds?": 10**6,
    r"s|secs?|seconds?": 10**9,
    r"m|mins?|minutes?": 60 * 10**9,
    r"h|hrs?|hours?": 3600 * 10**9,
    r"d|days?": _DAY_NS,
    r"w|weeks?": 7 * _DAY_NS,
}
_AMOUNT = rf"(\d{{1,12}}(?:\.\d+)?|\.\d+) ?({'|'.join(_UNITS)})(?![a-z]) ?"
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)


@attrs.frozen
class Moment:
    """A time as it was typed. Only a ledger can tell which moment two of the kinds mean.

    Attributes:
        ns: Since the epoch, since midnight in UTC, or back from the end of the last request.
    """

    text: str
    kind: Literal["date", "time of day", "ago"]
    ns: int

    def within(self, first_ns: int, last_ns: int) -> int:
        """The moment for a ledger of that period, in whole microseconds, as the page has them."""
        if self.kind == "time of day":
            return self._on_its_day(first_ns, last_ns)
        return (max(last_ns - self.ns, 0) if self.kind == "ago" else self.ns) // 1000 * 1000

    def _on_its_day(self, first_ns: int, last_ns: int) -> int:
        latest = last_ns - (last_ns - self.ns) % _DAY_NS
        if latest - _DAY_NS >= first_ns:
            raise InvalidArgumentError(
                f"{self.text!r} comes on more than one day from {clock_text(first_ns)} to "
                f"{clock_text(last_ns)}; give the date too, as in '{clock_text(latest)}'"
            )
        is_next_nearer = latest + _DAY_NS - last_ns < first_ns - latest
        return latest + _DAY_NS * is_next_nearer


def parse(text: str) -> Moment:
    """A time without a zone is in UTC, as are all that the reports print."""
    plain = " ".join(text.split()).lower()
    if length := re.fullmatch(rf"(?:-|now ?- ?)?((?:{_AMOUNT})+)(?:ago)?", plain):
        amounts = re.findall(_AMOUNT, length[1])
        return Moment(text, "ago", sum(round(float(n) * _unit_ns(unit)) for n, unit in amounts))
    if epoch := re.fullmatch(r"@?(\d{10})(?:\.(\d{1,9})|((?:\d{3}){0,3}))", plain):
        return Moment(text, "date", int(epoch[1] + (epoch[2] or epoch[3]).ljust(9, "0")))
    iso = re.sub(r" ?(UTC|GMT|Z)$", "+00:00", plain.upper())
    iso = re.sub(r" (?=[+-]\d\d(:?\d\d)?$)", "", iso)
    iso = re.sub(r"(^|[ T])(\d:)", r"\g<1>0\2", iso)
    with contextlib.suppress(ValueError, OverflowError):
        if re.match(r"\d\d:\d\d", iso):
            return Moment(text, "time of day", _epoch_ns(f"1970-01-01 {iso}") % _DAY_NS)
        # Python would read the zone of a date without a time as a time of day.
        if re.match(r"\d{4}-\d\d-\d\d($|[ T]\d\d:\d\d)", iso) and 0 <= _epoch_ns(iso) < 2**63:
            return Moment(text, "date", _epoch_ns(iso))
    raise InvalidArgumentError(
        f"cannot read {text[:100]!r} as a time; write 10m, 1h30m, 14:05, '2027-01-15 14:05:30' or "
        "2027-01-15T15:05+01:00"
    )


def _unit_ns(unit: str) -> int:
    return next(ns for names, ns in _UNITS.items() if re.fullmatch(names, unit))


def _epoch_ns(iso: str) -> int:
    moment = datetime.datetime.fromisoformat(iso)
    moment = moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)
    return (moment - _EPOCH) // datetime.timedelta(microseconds=1) * 1000
