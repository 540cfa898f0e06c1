"""From pairs of episodes to marked rows and a verdict."""

import numpy as np
import pytest
from scipy import stats

from ppo_freeze.evaluation.check.measures import DRIFT, FALLS, ROUGHNESS, TURN, VELOCITY
from ppo_freeze.evaluation.check.verdict import Row, judged, shortfall, verdict_of

STARTS = np.random.default_rng(0).uniform(0.05, 0.3, 64)  # some are much harder than others


def errors(condition, factor, measure=VELOCITY, seed=1):
    noise = np.random.default_rng(seed).normal(0, 0.01, (2, 64))
    return Row(condition, measure, STARTS + noise[0], factor * STARTS + noise[1])


def falls(condition, base, tuned):
    return Row(condition, FALLS, 1.0 * (np.arange(64) < base), 1.0 * (np.arange(64) < tuned))


def results(*rows):
    return [row.result for row in judged(rows)]


def test_chance_is_that_of_a_paired_t_test_or_of_a_sign_test():
    row = errors("job", 1.02)
    assert row.chance == pytest.approx(stats.ttest_rel(row.base, row.tuned).pvalue)
    row = Row(
        "job",
        FALLS,
        np.repeat([0.0, 1, 1, 0], [9, 2, 5, 40]),
        np.repeat([1.0, 0, 1, 0], [9, 2, 5, 40]),
    )
    assert row.chance == pytest.approx(stats.binomtest(2, 11).pvalue)


def test_a_row_is_marked_only_beyond_both_chance_and_a_size_that_matters():
    assert errors("job", 1.07).chance < 1e-6
    assert results(errors("job", 1.07), errors("job", 1.15)) == ["same", "worse"]
    assert results(falls("a", 0, 4), falls("b", 0, 9), falls("c", 9, 0)) == [
        "same",
        "worse",
        "better",
    ]
    assert results(Row("job", DRIFT, STARTS, STARTS + 0.02)) == ["same"]
    assert results(Row("job", DRIFT, STARTS, STARTS + 0.04)) == ["worse"]


def test_in_tables_of_equal_policies_few_have_any_row_marked():
    random = np.random.default_rng(0)
    marked = 0
    for _ in range(200):
        rows = [Row(str(n), VELOCITY, *random.exponential(1, (2, 32))) for n in range(20)]
        marked += set(results(*rows)) != {"same"}
    assert marked <= 15  # with no allowance for the 20 rows, it would be about 125


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [
        ([errors("job", 0.5), errors("other", 1)], "better"),
        ([errors("job", 0.5), errors("other", 1.5)], "mixed"),
        ([errors("job", 0.5), errors("job", 1.5, TURN)], "mixed"),
        ([errors("job", 1), errors("other", 0.5)], "same"),
        ([errors("job", 1), errors("job", 0.5, ROUGHNESS)], "same"),
        ([errors("job", 1), errors("other", 1.5)], "worse"),
        ([errors("job", 1.5), errors("job", 0.5, TURN)], "worse"),
        ([falls("job", 0, 40), errors("job", 0.5)], "worse"),
        ([falls("job", 40, 0), errors("job", 2, ROUGHNESS)], "better"),
        ([falls("job", 14, 0), errors("job", 8)], "mixed"),
    ],
)
def test_the_verdict(rows, verdict):
    assert verdict_of(judged(rows), "job") == verdict


def test_a_policy_that_stays_up_by_standing_still_has_fallen_short():
    healthy = [falls("healthy", 0, 0), errors("healthy", 1)]
    stands = [falls("job", 64, 0), errors("job", 4), *healthy]
    assert shortfall(stands, "job", "healthy")[0].measure is VELOCITY
    assert shortfall([falls("job", 64, 30), *healthy], "job", "healthy")[0].measure is FALLS
    assert not shortfall([falls("job", 64, 2), errors("job", 1.5), *healthy], "job", "healthy")
