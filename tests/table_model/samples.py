"""A synthetic table for the `TableModel` tests."""

import numpy as np
import polars as pl

FEATURES = ["mass", "length", "color"]


def generate_birds(row_count, seed=0, id_prefix="b"):
    rng = np.random.default_rng(seed)
    species = rng.integers(3, size=row_count)
    length = (40 + 4 * species + rng.normal(0, 1.2, row_count)).round(1)
    return pl.DataFrame(
        {
            "tag": [f"{id_prefix}{number:04}" for number in range(row_count)],
            "mass": (4000 + 600 * (species == 1) + rng.normal(0, 200, row_count)).round(),
            "length": length,
            "color": rng.choice(["Grey", "Brown"], row_count),
            "species": np.array(["Auk", "Gull", "Tern"])[species],
            "wingspan": (2 * length + rng.normal(0, 1, row_count)).round(2),
        }
    )
