import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from misclick.click_models.hit_model_fitting import _CandidateDesign
from misclick.click_models.mixture import Mixture
from misclick.stats.logistic import solve_newton_step


@given(st.integers(0, 1000))
def test_candidate_design_equals_the_dense_matrix(seed):
    rng = np.random.default_rng(seed)
    items = np.sort(rng.integers(4, size=rng.integers(9)))
    features, offsets = rng.integers(2, size=(2, len(items), 3)) * 1.0
    blocks, factors = list(rng.integers(2, size=(2, 4, 2)) * 1.0), rng.integers(3, size=(2, len(items))) / 2
    design = _CandidateDesign(features, offsets, items, blocks, factors)
    dense = np.hstack(
        [features, offsets, *(blocks[index][items] * factors[index, :, None] for index in (0, 1))]
    )
    is_used = (dense != dense[:1]).any(axis=0) | np.isin(np.arange(10), (3, 4, 5))
    np.testing.assert_array_equal(design.is_used, is_used)
    dense, weights, row_weights = dense[:, is_used], rng.random(is_used.sum()), rng.random(len(items))
    np.testing.assert_allclose(design.compute_logits(weights), dense @ weights)
    np.testing.assert_allclose(design.sum_rows(row_weights), row_weights @ dense)
    np.testing.assert_allclose(
        design.sum_outer_products(row_weights), (dense.T * row_weights) @ dense, atol=1e-5
    )


@pytest.mark.parametrize("diagonal", [2.0, -2.0])
def test_newton_step_is_solved_with_or_without_a_cholesky_factor(diagonal):
    hessian, gradient = np.array([[3.0, 1.0], [1.0, diagonal]]), np.array([1.0, 2.0])
    np.testing.assert_allclose(hessian @ solve_newton_step(hessian, gradient), gradient)


def test_mixture_has_unit_mass_and_agrees_with_its_grid():
    centres, scales = np.array([[[10, 600], [700, 300.0]]]), np.array([[[40, 300], [90, 25.0]]])
    mixture = Mixture.from_kernels(centres, scales, np.array([[1280, 720.0]]), centres[..., 0])
    mixture = mixture.with_weights(np.array([[0.3, 0.7]]))
    positions, widths = mixture.build_grid(200)
    ((_, (density,)),) = mixture.evaluate_on_grid(positions)
    assert widths[0, 0] @ density @ widths[0, 1] == pytest.approx(1, abs=1e-3)
    assert density[50, 120] == pytest.approx(
        mixture.evaluate_density(positions[:, [0, 1], [50, 120]])[0], rel=1e-5
    )
