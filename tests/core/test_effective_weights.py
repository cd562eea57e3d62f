"""Effective weights against closed forms for repeated rows and case-control samples."""

import numpy as np
import pytest

from chartcast.core.effective_weights import apply_effective_weights, compute_trimming_factors
from chartcast.core.targets import Targets
from chartcast.predictor.calibration import Calibration


def make_label_targets(labels, weight):
    return Targets(labels[:, None], weight[:, None].astype(np.float32), np.zeros(1, np.int64))


def test_weights_are_unchanged_with_one_unweighted_row_per_person():
    rng = np.random.default_rng(0)
    weight = rng.choice(np.float32([0, 0.4, 1]), (200, 4)) * np.float32([1, 1, 1, 0])
    targets = Targets(rng.random(weight.shape) < 0.2, weight, np.array([0, 0, 1, 2]))
    np.testing.assert_array_equal(apply_effective_weights(targets, np.arange(200), np.ones(200)).weight, weight)


def test_copies_of_rows_do_not_change_calibration():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(200, 1)), rng.random(200) < 0.4
    expected = Calibration.fit(logits, make_label_targets(labels, np.ones(200)))
    person = np.repeat(np.arange(200), 20)
    targets = apply_effective_weights(make_label_targets(labels[person], np.ones(4000)), person, np.ones(4000))
    actual = Calibration.fit(logits[person], targets)
    np.testing.assert_allclose([actual.slope, actual.intercept], [expected.slope, expected.intercept], rtol=1e-4)


def test_case_control_weights_have_information_of_sample():
    """The log odds of a sample with a cases and b controls have variance 1 / a + 1 / b."""
    is_case = np.arange(3000) < 1000
    weight = np.where(is_case, 0.02 * 3, 0.98 * 1.5)
    targets = apply_effective_weights(make_label_targets(is_case, weight), np.arange(3000), weight)
    assert np.average(is_case, weights=targets.weight[:, 0]) == pytest.approx(0.02)
    assert targets.weight.sum() * 0.02 * 0.98 == pytest.approx(1 / (1 / 1000 + 1 / 2000), rel=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_trimming_keeps_nearly_all_weight_of_skewed_row_counts(seed):
    row_counts = np.ceil(np.random.default_rng(seed).lognormal(1, 1, 2000)).astype(int)
    assert compute_trimming_factors(np.repeat(np.arange(2000), row_counts)).mean() > 0.98


def test_trimming_reduces_extreme_row_count_to_that_of_other_persons():
    person = np.repeat(np.arange(100), [500, 6, *[2] * 98])
    np.testing.assert_allclose(np.bincount(person, compute_trimming_factors(person)), [2, 6, *[2] * 98])
