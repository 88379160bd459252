from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.covariance import MinCovDet
from sklearn.decomposition import KernelPCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier
from support.synthetic import create_synthetic_cell

import misclick
from misclick.records.columns import HiddenStates, TargetColumns
from misclick.scores.discovery import get_all_methods
from misclick.scores.probes import density, projection
from misclick.scores.probes.eigenvectors import compute_principal_axes, decompose_in_single_precision
from misclick.scores.probes.projection import attach_gram_matrix

PROBES = ("mahalanobis", "mahalanobis_rmd", "mahalanobis_rde", "sep", "saplma")


def fit_and_score(name, cell, count):
    method, rows = get_all_methods()[name], np.arange(len(cell))
    fitted = method.fit_parameters(cell.take(rows[:count]), ~cell.hit[:count])
    return method.compute_scores(cell.take(rows[count:]), fitted)


def compute_distance(points, mean, centred):
    covariance = centred.T @ centred / len(centred)
    covariance += 1e-4 * np.trace(covariance) / len(covariance) * np.eye(len(covariance))
    return np.einsum("ij,ji->i", points - mean, np.linalg.solve(covariance, (points - mean).T))


@pytest.fixture(scope="module", params=["narrow", "wide", "wide with a Gram matrix"])
def cell(request):
    cell = create_synthetic_cell(260, width=12 if request.param == "narrow" else 200)
    return replace(cell, hidden=attach_gram_matrix(cell.hidden, 100)) if "Gram" in request.param else cell


def test_the_closed_forms_equal_their_literal_versions(cell):
    states, miss = cell.hidden.values.astype(float), ~cell.hit[:100]
    training_states, test_states = states[:100], states[100:]
    means = np.where(miss[:, None], training_states[miss].mean(0), training_states[~miss].mean(0))
    from_hits = compute_distance(test_states, training_states[~miss].mean(0), training_states - means)
    from_all = compute_distance(
        test_states, training_states.mean(0), training_states - training_states.mean(0)
    )
    logistic = LogisticRegression(tol=1e-10, max_iter=10_000).fit(training_states, miss)
    np.testing.assert_allclose(fit_and_score("mahalanobis", cell, 100), from_hits, rtol=1e-5)
    np.testing.assert_allclose(fit_and_score("mahalanobis_rmd", cell, 100), from_hits - from_all, rtol=1e-4)
    np.testing.assert_allclose(
        fit_and_score("sep", cell, 100), logistic.predict_proba(test_states)[:, 1], atol=2e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "states", ["narrow", "wide", "large", "small", "outlier dimensions", "duplicates", "low rank"]
)
@pytest.mark.parametrize("has_gram", [False, True])
def test_large_calibration_solvers_match_the_exact_auroc(states, has_gram, monkeypatch):
    cell = create_synthetic_cell(1_600, width=40 if states == "narrow" else 640)
    matrix = cell.hidden.values * np.float32({"large": 5, "small": 0.01}.get(states, 1))
    if states == "outlier dimensions":
        matrix[:, :3] *= 100
    if states == "duplicates":
        matrix[:600] = matrix[np.arange(600) // 4]
    if states == "low rank":
        matrix = matrix[:, :80] @ np.random.default_rng(0).normal(0, 0.1, (80, 640)).astype(np.float32)
    aurocs = []
    for max_exact_items in (600, 599):
        for module in (density, projection):
            monkeypatch.setattr(module, "MAX_EXACT_ITEMS", max_exact_items)
        hidden = HiddenStates(matrix, np.arange(1_600))
        cell = replace(cell, hidden=attach_gram_matrix(hidden, 600) if has_gram else hidden)
        aurocs.append([roc_auc_score(~cell.hit[600:], fit_and_score(name, cell, 600)) for name in PROBES])
    np.testing.assert_allclose(*aurocs, atol=0.01)


@pytest.mark.parametrize("rank", [1_000, 5, 0])
def test_leading_axes_of_a_large_matrix_match_the_full_decomposition(rank):
    factors = np.random.default_rng(0).normal(size=(1_000, rank)) / np.arange(1, rank + 1) ** 0.5
    matrix = factors @ factors.T
    values, vectors = compute_principal_axes(matrix, 1.0, max_axes=30)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix)[::-1][: min(rank, 30)], rtol=1e-4)
    np.testing.assert_allclose(matrix @ vectors, vectors * values, atol=1e-3)


@pytest.mark.slow
def test_single_precision_decomposition_refuses_an_ill_conditioned_matrix():
    states = np.random.default_rng(0).normal(size=(50, 200))
    states -= states.mean(axis=0)
    values, _ = decompose_in_single_precision(states @ states.T)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(states @ states.T)[:0:-1], rtol=1e-4)
    states[:, 0] *= 1e4
    assert decompose_in_single_precision(states @ states.T) is None
    assert decompose_in_single_precision(np.zeros((5, 5))) is None


def test_robust_distance_ranking_matches_sklearn():
    cell = create_synthetic_cell(700, width=20, signal=2)
    states, hit = cell.hidden.values.astype(float), cell.hit[:450]
    pca = KernelPCA(100, kernel="rbf").fit(states[:450])
    robust = MinCovDet(random_state=0).fit(pca.transform(states[:450][hit]))
    expected, actual = (
        robust.mahalanobis(pca.transform(states[450:])),
        fit_and_score("mahalanobis_rde", cell, 450),
    )
    assert spearmanr(actual, expected).statistic > 0.8
    assert roc_auc_score(~cell.hit[450:], actual) > roc_auc_score(~cell.hit[450:], expected) - 0.03


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_mlp_auroc_matches_sklearn_on_wide_states():
    cell = create_synthetic_cell(700, width=1024, signal=2, seed=3)
    states, miss = cell.hidden.values, ~cell.hit
    reference_model = MLPClassifier((256, 128, 64), random_state=0).fit(states[:200], miss[:200])
    expected = roc_auc_score(miss[200:], reference_model.predict_proba(states[200:])[:, 1])
    assert roc_auc_score(miss[200:], fit_and_score("saplma", cell, 200)) > expected - 0.01


def test_mlp_learns_nonlinear_boundary():
    cell = create_synthetic_cell(600, width=0)
    rng = np.random.default_rng(0)
    states = rng.normal(0, 0.3, (600, 8))
    signs = rng.choice([-1, 1], 600)
    states[:, :2] += np.column_stack([signs, np.where(cell.hit, signs, -signs)])
    cell = replace(cell, hidden=HiddenStates(states.astype(np.float32), np.arange(600)))
    network, line = (roc_auc_score(~cell.hit[200:], fit_and_score(n, cell, 200)) for n in ("saplma", "sep"))
    assert network > 0.95 > 0.65 > line


@pytest.mark.slow
@pytest.mark.parametrize("per_screen", [1, 5])
def test_probe_auroc_is_chance_level_on_noise(per_screen):
    """With five items a screenshot, they share its state and its label: a leak would give an AUROC near 1."""
    cell, screens = create_synthetic_cell(500, width=0, per_screen=per_screen), np.arange(500) // per_screen
    means = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        noise = replace(
            cell,
            hidden=HiddenStates(rng.normal(size=(500, 128)).astype(np.float32)[screens], np.arange(500)),
            targets=TargetColumns.create_unknown(500),
            stated_correct=rng.integers(2, size=500).astype(float)[screens],
        )
        metrics = misclick.evaluate(noise, methods=PROBES, splits=4, draws=0).metrics
        means.append(metrics.filter(metric="auroc")["mean"].to_numpy())
    np.testing.assert_allclose(np.mean(means, axis=0), np.full(5, 0.5), atol=0.03 * per_screen**0.5)


@pytest.mark.parametrize("name", PROBES)
def test_probe_requires_three_per_class_and_handles_constant_states(name):
    cell = replace(
        create_synthetic_cell(20, width=0), hidden=HiddenStates(np.ones((20, 30), np.float32), np.arange(20))
    )
    method = get_all_methods()[name]
    assert method.fit_parameters(cell, np.arange(20) < 2) is None
    scores = method.compute_scores(cell, method.fit_parameters(cell, np.arange(20) < 3))
    assert np.isfinite(scores).all()
    assert np.ptp(scores) == 0
