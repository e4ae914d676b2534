"""The order of waiting requests, on a scripted clock."""

import math
import types

import pytest

from ifrt_py.serving.admission.backlog import Backlog
from ifrt_py.serving.admission.queued_request import Stage


def job(arrival, timeout=None, shape="small"):
    return types.SimpleNamespace(
        rank=(0, arrival),
        priority=0,
        stage=Stage.WAITING,
        shape=shape,
        timeout=timeout,
        deadline=math.inf if timeout is None else arrival + timeout,
    )


def backlog_of(*jobs):
    backlog = Backlog()
    for each in jobs:
        backlog.add(each)
    return backlog


def overload(backlog, shape="small"):
    """Executions of 4 s that end at 100, too late only because they had waited."""
    for _ in range(2):
        backlog.note_execution([job(89, 10, shape)], 4, now=100)


def test_long_executions_alone_make_nobody_give_way():
    jobs = [job(99, 2), job(99.5, 60), job(99.7)]
    backlog = backlog_of(*jobs)
    for timeout in (None, 1000, 1) * 3:  # the last would have been late on an idle device too
        backlog.note_execution([job(50, timeout)], 40, now=100)
    assert list(backlog.candidates(100)) == jobs and not backlog.may_be_late(jobs[0], 100)


def test_under_overload_those_with_time_go_first_until_it_ends():
    hurried, less_hurried, relaxed, untimed, last = jobs = [
        *(job(arrival, 10) for arrival in (92, 93, 99)),
        job(99.5),
        job(99.9, 10),
    ]
    overload(backlog := backlog_of(*jobs))
    assert list(backlog.candidates(100)) == [relaxed, less_hurried, hurried, untimed, last]
    backlog.note_expiry(hurried, 102)
    assert backlog.may_be_late(last, 111) and not backlog.may_be_late(last, 112)


def test_a_shape_is_not_judged_by_the_time_of_another():
    jobs = [job(92, 10), job(93, 10, "large"), job(99, 10, "large")]
    overload(backlog := backlog_of(*jobs), "large")
    assert list(backlog.candidates(100)) == [jobs[0], jobs[2], jobs[1]]


def test_an_empty_backlog_ends_the_overload():
    overload(backlog := backlog_of(only := job(92, 10)))
    backlog.discard(only)
    backlog.note_execution([only], 4, now=101)
    assert not backlog.may_be_late(job(101, 1), 101)


@pytest.mark.parametrize("load", [1.5, 3, 10])
def test_overload_leaves_most_of_the_capacity_for_answers_in_time(load):
    arrivals, backlog = [job(n / load, 10) for n in range(int(500 * load))], Backlog()
    now = answered = 0
    while now < 500:
        while arrivals and arrivals[0].rank[1] <= now:
            backlog.add(arrivals.pop(0))
        for expired in [each for each in backlog if each.deadline <= now]:
            backlog.note_expiry(expired, now)
            backlog.discard(expired)
        backlog.discard(chosen := next(backlog.candidates(now)))
        now += 1
        backlog.note_execution([chosen], 1, now)
        answered += now <= chosen.deadline
    assert answered > 0.97 * 500
