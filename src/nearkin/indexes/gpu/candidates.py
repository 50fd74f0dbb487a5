"""Generate candidates by a blocked float32 matrix product, with a lower bound on other rows.

Rows and queries are centred and scaled in float64, to X and Q, and only then rounded to float32.
With d features, summed in any order, a product and its added term are then off by at most

    slack * (|X|^2 + |Q|^2) + tiny,   slack = 2 ((1 + 2^-22)^(d + 8) - 1) + 3 input_error,

where 2^-22 covers adders that truncate, and `tiny` covers flushing to zero. So the *key*
`(1 - slack) |X|^2 - 2 X.Q`, plus `(1 - slack) |Q|^2 - tiny`, never exceeds |X - Q|^2. For inner
products Q has length 1, nothing is centred, and `-slack |X| - X.Q - tiny` never exceeds -X.Q.
Each row bears its own slack, so an outlier loosens the bound for no other row.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from nearkin.indexes.gpu.device import TorchDevice
from nearkin.indexes.params import SearchParams
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.refine import Candidates
from nearkin.metrics.angular import compute_euclidean_norms
from nearkin.utils.arrays import Array, Floats
from nearkin.utils.parallel import split_range

Tensor = Any

# Rows are scaled to coordinates below 2**30, and a query beyond 2**45 is left to the CPU. No sum
# can then overflow float32, and a factor flushed to zero costs each feature under 2**-79.
_ROW_EXPONENT = 30
_MAX_QUERY_VALUE = 2.0**45
_UNDERFLOW_ERROR = 2.0**-76
_MAX_PRODUCT = 1e300  # beyond this the CPU's float64 sums may overflow
_GROUP_SIZE = 16
_MIN_TILE_QUERIES = 256  # in a tile, for the product to run at full speed


class _Block(NamedTuple):
    points: Tensor
    """float32, with rows of zeros up to a whole number of groups."""
    squares: Tensor
    """Each row's squared norm, in float64."""


def _select_smallest(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` smallest keys of each row, unordered, and their columns."""
    group_count = keys.shape[1] // _GROUP_SIZE
    if group_count < 4 * count:
        return keys.topk(min(count, keys.shape[1]), largest=False, sorted=False)
    # They all lie in the groups with the smallest minima, and minima are far cheaper than `topk`.
    minima = keys.view(len(keys), _GROUP_SIZE, group_count).amin(1)
    groups = minima.topk(count, largest=False, sorted=False).indices
    members = group_count * torch.arange(_GROUP_SIZE, device=keys.device)
    columns = (groups[:, None, :] + members[:, None]).flatten(1)
    best_keys, order = keys.gather(1, columns).topk(count, largest=False, sorted=False)
    return best_keys, columns.gather(1, order)


class DeviceScan:
    def __init__(self, vectors: VectorStore, device: TorchDevice) -> None:
        self._vectors = vectors
        self._device = device
        self._is_product = vectors.lower_bound is None
        rows = vectors.rows
        scales = vectors.get_axis_scales()
        with np.errstate(over="ignore", invalid="ignore"):
            center = np.zeros(vectors.feature_count)
            if not self._is_product:
                center = np.median(vectors.get_points(vectors.sample_positions(256)), axis=0)
            extremes = (
                (rows.min(axis=0), rows.max(axis=0)) if vectors.row_scales is None else ([-1], [1])
            )
            max_value = np.max(np.abs(np.array(extremes, np.float64) - center) * scales)
            self._unit = math.ldexp(1, min(_ROW_EXPONENT - math.frexp(max_value)[1], 900))
        self.is_usable = bool(np.isfinite(max_value))
        """False for rows so far apart that float64 cannot hold their differences."""
        self._center = device.upload(center)
        self._scales = device.upload(scales)
        block_size = device.tile_bytes // (4 * max(_MIN_TILE_QUERIES, 2 * vectors.feature_count))
        self.row_slices = split_range(
            vectors.row_count, max(block_size - block_size % _GROUP_SIZE, _GROUP_SIZE)
        )
        self.cached_blocks: dict[int, _Block] = {}

    def _transform_points(self, points: Tensor) -> Tensor:
        """Center and scale float64 points in place."""
        return points.sub_(self._center).mul_(self._scales).mul_(self._unit)

    def _get_block(self, row_slice: slice) -> _Block:
        if cached := self.cached_blocks.get(row_slice.start):
            return cached
        vectors = self._vectors
        device = self._device
        points = device.upload(vectors.rows[row_slice]).double()
        if vectors.row_scales is not None:
            points *= device.upload(vectors.row_scales[row_slice])[:, None]
        float32_points = self._transform_points(points).float()
        padded = torch.nn.functional.pad(
            float32_points, (0, 0, 0, -len(float32_points) % _GROUP_SIZE)
        )
        block = _Block(padded, points.square_().sum(1))
        if device.can_cache_block():
            self.cached_blocks[row_slice.start] = block
        return block

    def _compute_offsets(
        self, block: _Block, ids: Array, params: SearchParams, slack: float
    ) -> Tensor:
        """Return what each row adds to its keys: infinity for padding and masked rows."""
        offsets = -slack * block.squares.sqrt() if self._is_product else (1 - slack) * block.squares
        if len(params.id_mask):
            offsets.masked_fill_(self._device.upload(~params.id_mask[ids]), math.inf)
        padding = 0, len(block.points) - len(ids)
        return torch.nn.functional.pad(offsets.float(), padding, value=math.inf)

    def _find_smallest_keys(
        self, queries: Tensor, params: SearchParams, candidate_count: int, slack: float
    ) -> tuple[Tensor, Tensor]:
        """Return each query's `candidate_count` smallest keys, ascending, and their rows."""
        device = self._device
        shape = (len(queries), candidate_count)
        best_keys = torch.full(shape, math.inf, dtype=torch.float32, device=device.device)
        rows = torch.zeros(shape, dtype=torch.int64, device=device.device)
        # The result handler excludes a single row, so only groups are masked here.
        excluded_groups = (
            device.upload(params.excluded_groups)[:, None] if len(params.groups) else None
        )
        factor = -1 if self._is_product else -2
        for (
            row_slice
        ) in self.row_slices:  # outermost, so that streamed rows cross to the device only once
            block = self._get_block(row_slice)
            ids = self._vectors.ids[row_slice]
            offsets = self._compute_offsets(block, ids, params, slack)
            groups = None if excluded_groups is None else device.upload(params.groups[ids])
            for query_slice in split_range(
                len(queries), 1 + device.tile_bytes // (4 * len(offsets))
            ):
                keys = torch.addmm(offsets, queries[query_slice], block.points.T, alpha=factor)
                if excluded_groups is not None:
                    keys[:, : len(ids)].masked_fill_(
                        excluded_groups[query_slice] == groups, math.inf
                    )
                keys, columns = _select_smallest(keys, candidate_count)
                best_keys[query_slice], order = torch.cat([best_keys[query_slice], keys], 1).topk(
                    candidate_count, largest=False
                )
                rows[query_slice] = torch.cat(
                    [rows[query_slice], columns + row_slice.start], 1
                ).gather(1, order)
        return best_keys, rows

    def _upload_queries(self, queries: Floats) -> tuple[Tensor, Floats]:
        """Return the queries on the device, and their norms: NaN for those out of range."""
        if self._is_product:
            norms = compute_euclidean_norms(queries)
            with np.errstate(over="ignore"):
                max_row_norm = (
                    2.0**_ROW_EXPONENT / self._unit * math.sqrt(self._vectors.feature_count)
                )
                norms[~((norms > 1e-300) & (norms * max_row_norm < _MAX_PRODUCT))] = np.nan
            points = self._device.upload(queries) / self._device.upload(norms)[:, None]
            return points.nan_to_num_(0).float(), norms
        points = self._transform_points(self._device.upload(queries))
        in_range = points.abs().amax(1) < _MAX_QUERY_VALUE
        points.masked_fill_(~in_range[:, None], 0)
        norms = points.square().sum(1).sqrt().masked_fill_(~in_range, math.nan)
        return points.float(), norms.cpu().numpy()

    def generate_candidates(
        self, queries: Floats, params: SearchParams, candidate_count: int
    ) -> Candidates:
        """Return the `candidate_count` rows with the smallest keys for each query."""
        feature_count = self._vectors.feature_count
        error = self._device.get_input_error()
        slack = 2 * math.expm1((feature_count + 8) * 2.0**-22) + 3 * error
        with torch.autocast(self._device.device.type, enabled=False), torch.inference_mode():
            points, norms = self._upload_queries(queries)
            best_keys, rows = self._find_smallest_keys(points, params, candidate_count, slack)
            sizes = best_keys.isfinite().sum(1).cpu().numpy()
            last_keys = best_keys[:, -1].double().cpu().numpy() - feature_count * _UNDERFLOW_ERROR
            positions = rows.int().cpu().numpy()
        if self._device.get_input_error() > error:  # another thread has changed the settings
            return self.generate_candidates(queries, params, candidate_count)
        with np.errstate(over="ignore", invalid="ignore"):
            if self._is_product:
                lower_bounds = last_keys * (norms / self._unit)
            else:
                lower_bounds = np.sqrt(last_keys + (1 - slack) * norms**2) / self._unit
        return Candidates(positions, sizes, lower_bounds)  # a bound of NaN verifies nothing
