"""A grid of query images and their neighbors."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from nearkin.plot import style
from nearkin.utils.arrays import Array

_MAX_IMAGES = 1000
# In units of the column width.
_IMAGE_SIZE = 0.86
_QUERY_GAP = 0.3
_ROW_HEIGHT = 1.25  # includes the caption
_MISMATCH_STYLE: dict[str, Any] = {"color": style.RED, "weight": "bold"}


def _check_captions(name: str, labels: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    if labels is None:
        return np.full(shape, None)
    if np.shape(labels) != shape:
        raise ValueError(f"{name} must have shape {shape}; got {np.shape(labels)}.")
    return np.asarray(labels, object)


def neighbor_images(
    queries: ArrayLike,
    neighbors: ArrayLike,
    query_labels: ArrayLike | None = None,
    neighbor_labels: ArrayLike | None = None,
    *,
    cmap: str = "gray_r",
    ax: Axes | None = None,
) -> Axes:
    """Plot one row per query image, followed by its neighbors' images, nearest first.

    Parameters
    ----------
    queries : array-like of shape (n_queries, height, width)
        Color images have a last axis of 3 (RGB) or 4 (RGBA).
    neighbors : array-like of shape (n_queries, k, height, width)
        Typically `training_images[ids]`, with ids from `kneighbors`. The limit is 1,000 images.
    query_labels : array-like of shape (n_queries,), optional
    neighbor_labels : array-like of shape (n_queries, k), optional
        Captions. One that differs from its query's is bold and red.
    cmap : str, default="gray_r"
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> images = np.random.default_rng(0).random((10, 8, 8))
    >>> ax = neighbor_images(images[:2], images[np.array([[2, 3], [4, 5]])])
    """
    query_array = np.asarray(queries)
    neighbor_array = np.asarray(neighbors)
    is_color = query_array.ndim == 4 and query_array.shape[-1] in (3, 4)
    shapes_match = neighbor_array.shape[:1] + neighbor_array.shape[2:] == query_array.shape
    if not ((query_array.ndim == 3 or is_color) and shapes_match and neighbor_array.size):
        raise ValueError(
            "queries must have shape (n, height, width) and neighbors (n, k, height, width), with "
            f"a last axis of 3 for color and n of at least 1. Got {query_array.shape} and "
            f"{neighbor_array.shape}."
        )
    query_count, k = neighbor_array.shape[:2]
    image_count = query_count * (k + 1)
    if image_count > _MAX_IMAGES:
        raise ValueError(
            f"queries and neighbors hold {image_count:,} images; the limit is {_MAX_IMAGES:,}."
        )
    images = np.concatenate([query_array[:, None], neighbor_array], axis=1).astype(np.float64)
    # One intensity scale for all images, so that they can be compared.
    images -= np.nanmin(images)
    images /= np.nanmax(images) or 1
    captions = np.column_stack(
        [
            _check_captions("query_labels", query_labels, (query_count,)),
            _check_captions("neighbor_labels", neighbor_labels, (query_count, k)),
        ]
    )

    ax = style.prepare_axes(ax, (0.8 * (k + 2), 0.6 + 0.85 * query_count))
    left_edges = np.arange(k + 1.0)
    left_edges[1:] += _QUERY_GAP
    pixel_shape = np.array(query_array.shape[1:3])
    height, width = _IMAGE_SIZE * pixel_shape / pixel_shape.max()
    for row, column in np.ndindex(query_count, k + 1):
        left = float(left_edges[column])
        top = row * _ROW_HEIGHT
        extent = left, left + width, top + height, top
        ax.imshow(images[row, column], cmap=cmap, vmin=0, vmax=1, extent=extent)
        caption = captions[row, column]
        if caption is not None:
            is_mismatch = query_labels is not None and caption != captions[row, 0]
            ax.text(
                left + width / 2,
                top + height + 0.05,
                str(caption),
                ha="center",
                va="top",
                fontsize="small",
                **(_MISMATCH_STYLE if is_mismatch else {}),
                **style.LITERAL_TEXT,
            )
    ax.set_xticks(left_edges + width / 2, ["Query", *(f"#{rank + 1}" for rank in range(k))])
    ax.tick_params(length=0, labeltop=True, labelbottom=False, labelleft=False)
    ax.spines[:].set_visible(False)
    ax.set_xlim(-0.05, left_edges[-1] + width + 0.05)
    ax.set_ylim(query_count * _ROW_HEIGHT - 0.1, -0.05)
    return ax
