"""`cv_results_`, and the selection of the best candidate from it."""

from typing import Any

import numpy as np
from scipy.stats import rankdata

from nearkin.estimators.parameters import deserialize_parameters, serialize_parameters
from nearkin.utils.arrays import Floats
from nearkin.utils.state import StateDict, check_state, get_checked_array

type CVResults = dict[str, Any]

_GRID_PARAMETERS = ("metric", "n_neighbors", "scaling", "weights")
_SCORE_TOLERANCE = 1e-12  # relative; scores that differ by less are tied


def summarize_times(seconds: Floats) -> dict[str, float]:
    """Return the timing columns of `cv_results_`, from each fold's fit and score seconds."""
    fit_seconds, score_seconds = seconds.T
    return {
        "mean_fit_time": float(fit_seconds.mean()),
        "std_fit_time": float(fit_seconds.std()),
        "mean_score_time": float(score_seconds.mean()),
        "std_score_time": float(score_seconds.std()),
    }


def build_results(
    candidates: list[dict[str, Any]], scores: Floats, times: dict[str, float]
) -> CVResults:
    """Return the table of `GridSearchCV`, from `scores` of shape (n_candidates, n_splits)."""
    results: CVResults = {name: np.full(len(candidates), value) for name, value in times.items()}
    for name in _GRID_PARAMETERS:
        dtype = int if name == "n_neighbors" else object
        values = np.fromiter((candidate[name] for candidate in candidates), dtype)
        results[f"param_{name}"] = np.ma.MaskedArray(values, mask=False)
    results["params"] = candidates
    results |= {f"split{split}_test_score": column for split, column in enumerate(scores.T)}
    means = scores.mean(axis=1)
    ranks = rankdata(-np.nan_to_num(means, nan=-np.inf), method="min").astype(np.int32)
    return results | {
        "mean_test_score": means,
        "std_test_score": scores.std(axis=1),
        "rank_test_score": ranks,
    }


def select_best_index(results: CVResults, standard_errors: Floats | None) -> int:
    """Return the candidate with the best score and then the smallest k.

    Given `standard_errors`, return instead the largest k within one standard error of that score.
    """
    means = results["mean_test_score"]
    ks = results["param_n_neighbors"].data
    if np.isnan(means).all():
        raise ValueError(
            "No candidate has a score on every fold. Either each n_neighbors is more than a fold's "
            "training rows, or the scorer is undefined on a test fold (too few samples or classes, "
            "or targets whose squares overflow)."
        )
    tolerance = _SCORE_TOLERANCE * abs(np.nanmax(means))
    tied_indices = np.flatnonzero(means >= np.nanmax(means) - tolerance)
    best_index = tied_indices[ks[tied_indices].argmin()]
    if standard_errors is None:
        return int(best_index)
    threshold = means[best_index] - standard_errors[best_index] - tolerance
    close_indices = np.flatnonzero(means >= threshold)
    finalists = close_indices[ks[close_indices] == ks[close_indices].max()]
    return int(finalists[np.argmax(means[finalists] >= means[finalists].max() - tolerance)])


def get_split_scores(results: CVResults) -> list[Floats]:
    return [column for name, column in results.items() if name.startswith("split")]


def serialize_results(results: CVResults, feature_count: int) -> StateDict:
    return {
        "settings": serialize_parameters(results["params"], feature_count),
        "scores": np.column_stack(get_split_scores(results)),
        "seconds": {name: column[0] for name, column in results.items() if name.endswith("_time")},
    }


def deserialize_results(state: StateDict, feature_count: int) -> CVResults:
    candidates = [deserialize_parameters(saved, feature_count) for saved in state["settings"]]
    scores = get_checked_array(state, "scores", np.float64, (len(candidates), None))
    check_state(scores.size, "there are no scores")
    times = {name: float(value) for name, value in state["seconds"].items()}
    return build_results(candidates, np.array(scores), times)
