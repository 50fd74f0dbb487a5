"""Matplotlib plots. Each function draws on the Axes `ax`, or on a new one, and returns it."""

from nearkin.plot.curves import bias_variance, concentration, error_against_k
from nearkin.plot.images import neighbor_images
from nearkin.plot.predictions import decision_regions, regression_fit
from nearkin.plot.traces import neighborhood, votes
from nearkin.plot.trees import tree_cells, tree_diagram

__all__ = [
    "bias_variance",
    "concentration",
    "decision_regions",
    "error_against_k",
    "neighbor_images",
    "neighborhood",
    "regression_fit",
    "tree_cells",
    "tree_diagram",
    "votes",
]
