"""`FairShare`, on a device and a clock that the test moves."""

import collections
import types

import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py import serving
from ifrt_py.serving.admission import fair_share


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(fair_share, "time", clock)
    return clock


def submit(gate, queue, tenant, count=1, **settings):
    with ifrt.custom_options({"tenant": tenant}):
        return [gate.submit(queue, tenant, **settings) for _ in range(count)]


def seconds_used(gate, clock, costs, executions):
    """Lets executions run one by one, each for its tenant's cost, after the one that is held."""
    used = collections.Counter()
    for _ in range(executions):
        gate.allow(1)
        (tenant,) = gate.started()
        clock.now += costs[tenant]
        used[tenant] += costs[tenant]
    gate.allow()
    return used


@pytest.mark.parametrize(("weights", "ratio"), [(None, 1), ({"slow": 3}, 3), ({"slow": 0.5}, 0.5)])
def test_tenants_get_device_time_by_weight_whatever_their_requests_cost(
    gate, clock, weights, ratio
):
    fair = serving.FairShare(weights=weights)
    with serving.Queue(gate.compile(), max_in_flight=1, fair=fair) as queue:
        gate.occupy(queue)
        submit(gate, queue, "slow", 150), submit(gate, queue, "quick", 150)
        used = seconds_used(gate, clock, {"slow": 4, "quick": 1}, 120)
    assert used["slow"] / used["quick"] == pytest.approx(ratio, rel=0.1)


def test_a_light_tenant_waits_only_for_what_is_in_flight(gate, clock):
    with serving.Queue(gate.compile(), max_in_flight=1, fair=serving.FairShare()) as queue:
        submit(gate, queue, "flood", 50, priority=100)
        gate.started()
        for _ in range(5):
            clock.now += 1
            submit(gate, queue, "light")
            gate.allow(1)
            assert gate.started() == ["light"]
            clock.now += 0.1
            gate.allow(1)
            assert gate.started() == ["flood"]
        gate.allow()


def test_a_tenant_saves_nothing_up_while_it_is_away(gate, clock):
    with serving.Queue(gate.compile(), max_in_flight=1, fair=serving.FairShare()) as queue:
        submit(gate, queue, "early", 60)
        for _ in range(30):
            gate.started()
            clock.now += 1
            gate.allow(1)
        gate.started()
        submit(gate, queue, "late", 30)
        used = seconds_used(gate, clock, {"early": 1, "late": 1}, 20)
    assert abs(used["early"] - used["late"]) <= 2


def test_a_flood_cannot_lock_another_tenant_out_of_a_full_queue(gate):
    exe, fair = gate.compile(), serving.FairShare()
    with serving.Queue(exe, max_in_flight=1, max_waiting=6, fair=fair) as queue:
        gate.occupy(queue)
        flood = submit(gate, queue, "flood", 6, priority=100)
        with pytest.raises(ifrt.ResourceExhaustedError):
            submit(gate, queue, "flood")
        light = submit(gate, queue, "light", 3)
        with pytest.raises(ifrt.ResourceExhaustedError):
            submit(gate, queue, "light")
        assert (queue.waiting, queue.refused) == (6, 5)
        gate.allow()
    assert [np.asarray(ticket.result()[0]) for ticket in light + flood[:3]] == [2] * 6
    for ticket in flood[3:]:
        with pytest.raises(ifrt.ResourceExhaustedError):
            ticket.result()


def test_priorities_order_a_tenants_own_requests(gate):
    with serving.Queue(gate.compile(), max_in_flight=1, fair=serving.FairShare()) as queue:
        gate.occupy(queue)
        for priority in (0, 2, 1):
            gate.submit(queue, priority, priority=priority)
        gate.allow()
    assert gate.launches[1:] == [[2], [1], [0]]


def test_time_used_through_one_queue_counts_in_another(gate, clock):
    exe, fair = gate.compile(), serving.FairShare()
    with serving.Queue(exe, 1, fair=fair) as first, serving.Queue(exe, 1, fair=fair) as second:
        (ticket,) = submit(gate, first, "heavy")
        gate.started()
        clock.now += 10
        gate.allow(1)
        ticket.result()
        first.close()
        clock.now += 1
        gate.occupy(second)
        submit(gate, second, "heavy", 20), submit(gate, second, "light", 20)
        assert seconds_used(gate, clock, {"heavy": 1, "light": 1}, 9) == {"light": 9}


def test_it_changes_no_answer_in_batches(any_client):
    x = np.zeros(8, np.float32)
    exe, fair = any_client.compile(ifrt.Program.from_jax(lambda x: x + 1, x)), serving.FairShare()
    with serving.Queue(exe, batching=serving.Batching(), fair=fair) as queue:
        options = [ifrt.ExecuteOptions(custom_options={"tenant": n % 3}) for n in range(60)]
        tickets = [queue.submit([x[:1] + n], each) for n, each in enumerate(options)]
    assert [ticket.result()[0].item() for ticket in tickets] == list(range(1, 61))


@pytest.mark.parametrize(
    "arguments",
    [{"by": 3}, {"by": ""}, {"weights": [1]}]
    + [{"weights": {"a": bad}} for bad in (0, -1, "2", float("nan"), float("inf"))],
    ids=repr,
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ifrt.InvalidArgumentError):
        serving.FairShare(**arguments)


def test_a_flood_in_one_queue_leaves_a_turn_for_its_tenants_earlier_request_in_another(clock):
    accounts = serving.FairShare()._accounts
    a, b = (accounts.open(ifrt.CustomOptions({"tenant": name})) for name in "ab")
    flooded, other = (fair_share.Lane(frozenset(["cpu:0"])) for _ in range(2))
    accounts.launch(other, "run", [(b, 1)])
    flooded.waiting[a] = (0, 2)
    assert not accounts.is_ahead(flooded, a)
    other.waiting[a] = (0, 1)
    assert accounts.is_ahead(flooded, a)


def test_past_the_bound_the_tenants_idle_for_longest_are_forgotten():
    accounts = serving.FairShare()._accounts

    def visit(name):
        account = accounts.open(ifrt.CustomOptions({"tenant": name}))
        accounts.close(account)
        return account

    busy = accounts.open(ifrt.CustomOptions({"tenant": "busy"}))
    first, second, *_, last = map(visit, range(fair_share.MAX_IDLE_ACCOUNTS))
    assert visit(0) is first
    visit("one too many")
    assert visit(1) is not second
    assert (visit(0), visit(fair_share.MAX_IDLE_ACCOUNTS - 1), visit("busy")) == (first, last, busy)
