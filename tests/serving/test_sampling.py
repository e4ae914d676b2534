"""The choice of each next token, against NumPy and against the odds that it should have."""

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from ifrt_py.serving.engine.generation import SamplingSettings, greedy
from ifrt_py.serving.engine.sampling import next_tokens

choose = jax.jit(next_tokens)
VALUES = st.sampled_from([0.0, 1.0, -1.0, 2.5, -3e38, 3e38, np.inf, -np.inf, np.nan])
COUNT, LOGITS = 4000, np.random.default_rng(0).normal(size=70).astype("f4")


@given(VALUES, st.lists(st.tuples(st.integers(0, 1), st.integers(0, 69), VALUES), max_size=5))
def test_a_greedy_row_gets_its_first_best_token_or_is_marked_for_a_nan(rest, changes):
    logits = np.full((2, 70), rest, "f4")
    for row, token, value in changes:
        logits[row, token] = value
    expected = np.where(np.isnan(logits).any(1), -1, logits.argmax(1))
    np.testing.assert_array_equal(choose(logits, np.int32([1, 1]), *greedy(2)), expected)


def samples(settings, varying):
    seeds, rows = greedy(COUNT)
    positions, rows[:] = np.ones(COUNT, "i4"), settings
    [positions, seeds[:, 0], seeds[:, 1]][varying][:] = range(COUNT)
    return np.asarray(choose(np.tile(LOGITS, (COUNT, 1)), positions, seeds, rows))


@pytest.mark.parametrize("varying", range(3), ids=["position", "high word", "low word"])
@pytest.mark.parametrize("settings", [(1, 1, 0), (2, 0.8, 0), (3, 1, 12), (3, 0.5, 20)])
def test_samples_have_the_right_odds_whatever_differs_between_them(settings, varying):
    temperature, top_p, top_k = settings
    order = np.argsort(-LOGITS)[: top_k or None]
    odds = scipy.special.softmax(LOGITS[order].astype("f8") / temperature)
    kept = min(np.searchsorted(np.cumsum(odds), top_p) + 1, len(odds))
    counts = np.bincount(samples(SamplingSettings(*settings), varying), minlength=70)[order[:kept]]
    assert counts.sum() == COUNT
    assert scipy.stats.chisquare(counts, COUNT * odds[:kept] / odds[:kept].sum()).pvalue > 1e-4


def test_one_sample_tells_nothing_of_the_next_or_of_a_neighbouring_seeds():
    each = [samples(SamplingSettings(9, 1, 4), varying) for varying in range(3)]
    pairs = [(own[:-1], own[1:]) for own in each] + [(each[0][1:], own[:-1]) for own in each[1:]]
    for pair in pairs:
        table = scipy.stats.contingency.crosstab(*pair).count
        assert scipy.stats.chi2_contingency(table).pvalue > 1e-4
