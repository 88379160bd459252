import numpy as np

from misclick.stats.exponential import exponentiate_in_place


def test_compiled_exponential_matches_numpy():
    values = np.random.default_rng(0).uniform(-1, 1, (3, 2_000)) * [[1e-6], [3], [700]]
    np.testing.assert_allclose(exponentiate_in_place(values.copy()), np.exp(values), rtol=1e-15)
    np.testing.assert_allclose(exponentiate_in_place(values.copy().T), np.exp(values.T), rtol=1e-15)


def test_compiled_exponential_keeps_nan_and_does_not_wrap_around():
    missing, lowest, highest, *ones = exponentiate_in_place(np.r_[np.nan, -np.inf, 1e9, np.zeros(2_000)])
    assert np.isnan(missing)
    assert 0 <= lowest < 1e-300
    assert highest > 1e300
    assert set(ones) == {1}
