"""Learn the `coefficients` of a feature transform: column weights, or a projection matrix."""

import numpy as np

from nearkin.auto.feature_importance import compute_feature_importance
from nearkin.auto.training_fold import TrainingFold, build_membership_matrix, sum_by_code
from nearkin.auto.transforms import ScalingMethod
from nearkin.kernels.pair_differences import PairDifferences
from nearkin.utils.arrays import Array, Floats, SparseRows
from nearkin.utils.parallel import split_range

_MIN_RELATIVE_WEIGHT = 0.01
_NCA_STEP_COUNT = 20
_NCA_LEARNING_RATE = 0.25
_NCA_PENALTY = 0.1  # on the log weights' distance from their initial values
_MAX_BATCH_VALUES = 2**17  # fits in the L2 cache


def _normalize_weights(weights: Floats) -> Floats:
    """Scale `weights` to a maximum of 1, and zero the negligible ones."""
    maximum = weights.max()
    if not maximum > 0:
        return np.ones_like(weights)
    return np.where(weights > _MIN_RELATIVE_WEIGHT * maximum, weights / maximum, 0)


def compute_relevance_weights(fold: TrainingFold) -> Floats:
    """Weight each column by its univariate association with the target."""
    return _normalize_weights(np.sqrt(fold.relevance))


def compute_screened_weights(fold: TrainingFold) -> Floats:
    """Return relevance weights for the significant columns only.

    In a wide table, the chance relevance of the other columns adds up to most of the distance.
    """
    _, is_significant = compute_feature_importance(fold)
    return _normalize_weights(
        np.sqrt(fold.relevance) * is_significant[fold.get_source_columns("standard")]
    )


def compute_idf(fold: TrainingFold) -> Floats:
    """Return the smoothed inverse document frequency of each column of a sparse matrix."""
    features: SparseRows = fold.dataset.rows.features
    row_count, feature_count = features.shape
    document_counts = np.bincount(features.indices, minlength=feature_count)
    return 1 + np.log((1 + row_count) / (1 + document_counts))


def compute_relevance_idf(fold: TrainingFold) -> Floats:
    return compute_idf(fold) * fold.relevance**0.25


def learn_nca_weights(fold: TrainingFold, scaling: ScalingMethod, power: int) -> Floats:
    """Learn column weights that minimize the error of a softmax vote in fixed neighborhoods.

    This is neighborhood components analysis (Goldberger et al., 2004) with a diagonal matrix, for
    the Minkowski distance of `power` 1 or 2.
    """
    vectors = fold.get_vectors(scaling)
    neighborhoods = fold.neighborhoods
    dataset = fold.dataset
    prior_weights = fold.relevance ** (0.25 * power)
    if not len(neighborhoods):
        return _normalize_weights(prior_weights)
    anchors = np.arange(len(neighborhoods))
    distances = PairDifferences(vectors, anchors, neighborhoods, power).sum_by_pair(prior_weights)
    initial_weights = prior_weights / (distances.std(axis=0).mean() + 1e-9)

    # Each neighbor's error as a prediction for its anchor, of shape (neighbors, anchors).
    if dataset.class_count:
        errors = dataset.targets[neighborhoods.T] != dataset.targets[anchors]
    else:
        errors = dataset.response[neighborhoods.T, 0] - dataset.response[anchors, 0]
    # An anchor whose neighbors are all correct has no gradient under any weights.
    anchors = np.flatnonzero(errors.any(axis=0))
    errors = np.ascontiguousarray(errors[:, anchors], np.float32)
    differences = PairDifferences(vectors, anchors, neighborhoods[anchors], power)
    anchor_weights = dataset.weights[anchors].astype(np.float32)

    log_factors, momentum, squared_gradient_sum = np.zeros((3, len(initial_weights)))
    for step in range(1, _NCA_STEP_COUNT + 1):
        weights = initial_weights * np.exp(log_factors)
        distances = differences.sum_by_pair(weights)
        softmax = np.exp(np.maximum(distances.min(axis=0) - distances, -40))
        softmax /= softmax.sum(axis=0)
        vote_errors = (softmax * errors).sum(axis=0)
        pair_gradients = softmax * (errors - vote_errors) * (vote_errors * anchor_weights)
        penalty = _NCA_PENALTY * (vote_errors @ vote_errors) / len(neighborhoods)
        gradient = -differences.sum_by_column(pair_gradients) * weights + penalty * log_factors
        # Adam, with a floor on the second moment so that columns with small gradients move little.
        momentum = 0.7 * momentum + 0.3 * gradient
        squared_gradient_sum = squared_gradient_sum + gradient**2
        second_moment = (squared_gradient_sum + 0.3 * squared_gradient_sum.mean()) / step
        log_factors -= _NCA_LEARNING_RATE * momentum / (np.sqrt(second_moment) + 1e-12)
    return _normalize_weights((initial_weights * np.exp(log_factors)) ** (1 / power))


def _compute_matrix_power(scatter: Array, power: float, ridge: float) -> Floats:
    """Return a power of `scatter`, after scaling its mean eigenvalue to 1 and adding `ridge`."""
    eigenvalues, eigenvectors = np.linalg.eigh(scatter.astype(np.float64))
    mean_eigenvalue = eigenvalues.mean()
    eigenvalues = np.maximum(eigenvalues, 0) / (mean_eigenvalue if mean_eigenvalue > 0 else 1)
    return (eigenvectors * (eigenvalues + ridge) ** power) @ eigenvectors.T


def fit_gradient_outer_product(fold: TrainingFold) -> Floats:
    """Return a projection that stretches the directions in which the response changes locally.

    This is the expected gradient outer product (Trivedi et al., 2014), after local whitening.
    """
    vectors = fold.get_vectors("standard")
    neighborhoods = fold.neighborhoods
    feature_count = vectors.shape[1]
    neighbor_count = neighborhoods.shape[1]
    if not len(neighborhoods):
        return np.ones(feature_count)
    membership = build_membership_matrix(neighborhoods, len(vectors))
    centroids = membership @ vectors / neighbor_count
    weighted = vectors * np.sqrt(membership.sum(axis=0))[:, None]
    within_scatter = weighted.T @ weighted - neighbor_count * (centroids.T @ centroids)
    whitening = _compute_matrix_power(within_scatter, -0.5, ridge=0.05)

    vectors = vectors.astype(np.float32)
    response = fold.dataset.response.astype(np.float32)
    # A neighborhood with a constant target has no gradient.
    anchors = np.flatnonzero(np.ptp(fold.dataset.targets[neighborhoods], axis=1))
    batch_size = max(_MAX_BATCH_VALUES // (neighbor_count * feature_count), feature_count // 4)
    outer_product = np.zeros((feature_count, feature_count))
    for batch in split_range(len(anchors), batch_size):
        neighbor_indices = neighborhoods[anchors[batch]]
        centered_vectors = vectors[neighbor_indices]
        centered_vectors -= centroids[anchors[batch], None].astype(np.float32)
        centered_response = response[neighbor_indices]
        centered_response -= centered_response.mean(axis=1, keepdims=True)
        gradients = (centered_response.swapaxes(1, 2) @ centered_vectors).reshape(-1, feature_count)
        outer_product += gradients.T @ gradients
    stretch = _compute_matrix_power(whitening @ outer_product @ whitening, 0.5, ridge=0.003)
    return whitening @ stretch


def fit_lda(fold: TrainingFold, scaling: ScalingMethod) -> Floats:
    """Return the linear discriminants (Fisher, 1936), with a shrunken within-class scatter."""
    vectors = fold.get_vectors(scaling)
    codes = fold.dataset.targets
    class_count = fold.dataset.class_count
    class_sizes = np.bincount(codes, minlength=class_count)[:, None]
    class_means = sum_by_code(codes, class_count, vectors) / np.maximum(class_sizes, 1)
    residuals = vectors - class_means[codes]
    within_scatter = residuals.T @ residuals
    within_scatter /= within_scatter.diagonal().mean() or 1
    within_scatter[np.diag_indices_from(within_scatter)] += 0.03 + vectors.shape[1] / len(vectors)
    cholesky_factor = np.linalg.cholesky(within_scatter)
    weighted_means = (class_means - vectors.mean(axis=0)) * np.sqrt(class_sizes)
    whitened_means = np.linalg.solve(cholesky_factor, weighted_means.T)
    directions = np.linalg.svd(whitened_means, full_matrices=False).U[:, : max(class_count - 1, 1)]
    return np.linalg.solve(cholesky_factor.T, directions)


def fit_additive_model(fold: TrainingFold, scaling: ScalingMethod) -> Floats:
    """Return a projection onto each column's term in a ridge regression, and onto their sum.

    Generalized cross-validation (Golub, Heath and Wahba, 1979) chooses the penalty.
    """
    vectors = fold.get_vectors(scaling)
    vectors = vectors - vectors.mean(axis=0)
    row_count = len(vectors)
    eigenvalues, eigenvectors = np.linalg.eigh(vectors.T @ vectors)
    loadings = eigenvectors.T @ (vectors.T @ fold.dataset.response[:, 0])
    penalties = 3.0 ** np.arange(-1, 8)[:, None]
    inverses = 1 / (np.maximum(eigenvalues, 0) + penalties)
    shrinkage = eigenvalues * inverses
    residual_squares = row_count - (loadings**2 * inverses * (2 - shrinkage)).sum(axis=1)
    degrees_of_freedom = np.maximum(row_count - 1.2 * shrinkage.sum(axis=1), 1e-3)
    best_index = np.argmin(residual_squares / degrees_of_freedom**2)
    coefficients = eigenvectors @ (loadings * inverses[best_index])
    columns = fold.get_source_columns(scaling)
    terms = np.equal.outer(columns, np.unique(columns)) * coefficients[:, None]
    return np.column_stack([terms, coefficients])
