"""The one number that `quantize` reports for an output."""

import numpy as np
import pytest

from asyncnnfw._compiling.quantizing.error import error_of

Y = np.random.default_rng(0).normal(size=(40, 6, 5))


def test_values_of_one_size_are_judged_together():
    assert error_of([(Y[:9], Y[:9] * 1.1), (Y[9:], Y[9:] * 0.9)], 0) == pytest.approx(0.1)


@pytest.mark.parametrize("part", [np.s_[:, 4:], np.s_[:, :, 0]])
def test_large_values_do_not_hide_a_ruined_part(part):
    expected, got = Y * 640, Y * 640
    expected[part], got[part] = Y[part], Y[part] / 2
    assert error_of([(expected, got)], 0) == pytest.approx(0.5)


def test_an_outlier_does_not_hide_ordinary_rows_nor_they_it():
    expected, got = Y.copy(), Y * 1.4
    expected[7] = got[7] = Y[7] * 9999
    assert error_of([(expected, got)], 0) == pytest.approx(0.4)
    assert error_of([(expected, expected.clip(-9, 9))], 0) == pytest.approx(1, abs=0.01)


def test_scores_that_stay_near_zero_are_no_part_of_their_own():
    scores = np.abs(Y[:, :, 0]).clip(0, 1) * [1, 1, 1, 1, 1e-3, 1e-5]
    assert error_of([(scores, scores.round(2))], 0) < 0.01


def test_nor_are_features_that_lie_near_zero_by_chance():
    random = np.random.default_rng(1)
    vectors = np.linspace(-1, 1, 101) + random.normal(0, 0.005, (32, 101))
    assert error_of([(vectors, vectors + 0.01)], 0) == pytest.approx(0.017, abs=0.001)


def test_a_value_that_is_no_longer_finite_is_an_infinite_error():
    assert error_of([(Y, np.where(Y > 2, np.nan, Y))], 0) == np.inf
    masked = np.where(Y > 2, -np.inf, Y)
    assert error_of([(masked, masked)], 0) == 0
