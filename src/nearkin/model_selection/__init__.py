"""Cross-validated choice of k, kernel, metric and scaling, from one search per fold and space.

`estimators` has the public classes and `base` what they share. `cross_validation` scores the grid
from each fold's cached neighbors (`cached`), and `results` selects the best candidate.
"""
