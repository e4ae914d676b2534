"""What the records of a `serving.Engine` say of each request. Their counters mark them."""

import attrs
import numpy as np

from ifrt_profiling.store.columns import NONE, Column, totals
from ifrt_profiling.store.merged_steps import STEPS
from ifrt_profiling.store.store import Store
from ifrt_py.extend import PROMPT_TOKENS_COUNTER, REUSED_TOKENS_COUNTER, TOKENS_COUNTER

# With their defaults.
_COUNTERS = (
    (STEPS, 1),
    (PROMPT_TOKENS_COUNTER, NONE),
    (TOKENS_COUNTER, 0),
    (REUSED_TOKENS_COUNTER, 0),
)


@attrs.frozen
class Generation:
    """The times of a request's stream.

    Attributes:
        prompt_tokens: How many were read.
        tokens: How many were computed. After a stop token, that is up to two more than were given.
        slot_wait_ns: From `generate` to the start of its prompt.
        first_token_ns: From the request's start to its first token, or None if it had none.
        token_ns: The mean time from one token to the next, or None if it had no second token, or
            several streams.
        steps: How many executions it had after those for its prompt.
        longest_gap_ns: The longest time from one token to the next, or None as for `token_ns`.
        is_gap_merged: Whether that is only the mean gap of some steps that a ledger merged.
        reused_tokens: How many more of the prompt's came from a cache of prefixes.
    """

    prompt_tokens: int
    tokens: int
    slot_wait_ns: int
    first_token_ns: int | None
    token_ns: int | None
    steps: int = 0
    longest_gap_ns: int | None = None
    is_gap_merged: bool = False
    reused_tokens: int = 0


class Generations:
    """Columns beside those of the records.

    Attributes:
        steps: How many executions each record stands for.
        is_prefill: Whether it was work for a prompt.
        first_token: For each request, when it had that; or never, as the largest number.
        last_token: The same for its latest, or 0.
    """

    def __init__(self, store: Store, owner: Column, run_end: Column, requests: int) -> None:
        self._records = records = store.records
        self._run_end = run_end
        counted = np.zeros((len(_COUNTERS), records.size), np.int32)
        counted[1] = NONE
        for row in store.detailed_rows():
            counters = store.detail(row).counters
            if TOKENS_COUNTER in counters or PROMPT_TOKENS_COUNTER in counters:
                found = (counters.get(name, usual) for name, usual in _COUNTERS)
                counted[:, row] = [n if type(n) is int and 0 <= n < 2**31 else NONE for n in found]
        steps, self._prompt, tokens, self._reused = counted
        self.steps, self.is_prefill = np.maximum(steps, 1), self._prompt != NONE
        self._tokens = np.where(records.error == NONE, np.maximum(tokens, 0), 0)
        self.has_prompt = totals(owner, self.is_prefill, requests) > 0
        self.first_token = np.full(requests, np.iinfo(np.int64).max)
        first = self.is_prefill & (self._tokens > 0)
        np.minimum.at(self.first_token, owner[first], run_end[first])
        self.last_token = np.zeros(requests, np.int64)
        np.maximum.at(self.last_token, owner[self._tokens > 0], run_end[self._tokens > 0])

    def of(self, request: int, rows: Column, start_ns: int) -> Generation:
        """`rows` are its records. It must have a prompt."""
        records, prompt = self._records, rows[self.is_prefill[rows]]
        first, tokens = prompt[np.argmin(records.start_ns[prompt])], int(self._tokens[rows].sum())
        began, last = int(self.first_token[request]), int(self.last_token[request])
        streams = int(self._tokens[prompt].sum())
        has_gaps = streams == 1 and tokens > 1
        made = rows[self._tokens[rows] > 0]
        longest, is_merged = self._longest_gap(made) if has_gaps else (None, False)
        return Generation(
            prompt_tokens=int(self._prompt[prompt].sum()),
            tokens=tokens,
            slot_wait_ns=int(records.dispatch_ns[first] + records.queue_ns[first]),
            first_token_ns=began - start_ns if streams else None,
            token_ns=(last - began) // (tokens - 1) if has_gaps else None,
            steps=int(self.steps[made[~self.is_prefill[made]]].sum()),
            longest_gap_ns=longest,
            is_gap_merged=is_merged,
            reused_tokens=int(np.maximum(self._reused[prompt], 0).sum()),
        )

    def _longest_gap(self, rows: Column) -> tuple[int, bool]:
        """`rows` are the records that made a stream's tokens."""
        rows = rows[np.argsort(self._run_end[rows], kind="stable")]
        earlier_end, rows = self._run_end[rows[:-1]], rows[1:]
        # What came before a merged record's first launch belongs to its first step alone.
        pause = np.maximum(self._records.start_ns[rows] - earlier_end, 0)
        gaps = pause + (self._run_end[rows] - earlier_end - pause) // self.steps[rows]
        longest = np.argmax(gaps)
        return int(gaps[longest]), bool(self.steps[rows[longest]] > 1)
