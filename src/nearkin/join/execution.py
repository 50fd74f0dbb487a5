"""Run a join's searches, in this process or on a Dask cluster, and tabulate the pairs."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from nearkin.estimators.index_selection import select_index_factory
from nearkin.indexes.params import SearchParams
from nearkin.join.featurizers import JoinFeaturizer
from nearkin.join.inputs import JoinInput, NoteCallback, PointBatch
from nearkin.neighbors import Neighbors
from nearkin.tables.formats.batches import ParquetPart
from nearkin.utils.parallel import split_range

_MAX_BATCH_PAIRS = 1 << 20
_MAX_BATCH_VALUES = 1 << 24


@dataclass(frozen=True)
class JoinExecutor:
    """Finds `k` neighbors for each query. Without queries, it runs a self-join."""

    featurizer: JoinFeaturizer
    k: int
    max_distance: float | None
    recall: float | None

    def _tabulate_pairs(
        self, query_cells: pl.DataFrame, neighbors: Neighbors, neighbor_cells: pl.DataFrame
    ) -> pl.DataFrame:
        """`neighbor_cells` has a row for each entry of `neighbors`."""
        distances = pl.Series(self.featurizer.distance_column, neighbors.distances)
        distances *= self.featurizer.distance_scale
        query_indices = neighbors.repeat_per_neighbor(np.arange(len(query_cells)))
        pairs = pl.DataFrame(
            [
                query_cells["id"].gather(query_indices),
                pl.Series("rank", neighbors.get_ranks() + 1),
                neighbor_cells["id"].rename("neighbor"),
                distances,
                *neighbor_cells.drop("id"),
            ]
        )
        return pairs if self.max_distance is None else pairs.filter(distances <= self.max_distance)

    def _limit_batch_size(self, batches: Iterable[PointBatch]) -> Iterator[PointBatch]:
        for points, cells in batches:
            values_per_row = max(1, points.size // max(1, len(cells)))  # nonzeros, if sparse
            batch_size = min(_MAX_BATCH_PAIRS // self.k, _MAX_BATCH_VALUES // values_per_row)
            for row_slice in split_range(len(cells), max(1, batch_size)):
                yield PointBatch(points[row_slice], cells[row_slice])

    def run_locally(
        self, stored: PointBatch, queries: Iterable[PointBatch] | None
    ) -> Iterator[pl.DataFrame]:
        metric = self.featurizer.metric
        create_index = select_index_factory(stored.points, metric, "auto", self.recall, "cpu")
        index = create_index(stored.points, metric=metric, **self.featurizer.metric_params)
        row_offset = 0
        for points, cells in self._limit_batch_size([stored] if queries is None else queries):
            if cells.is_empty():
                neighbors = Neighbors(np.empty(0), np.empty(0, np.int64), np.zeros(1, np.int64))
            elif queries is None:
                query_ids = np.arange(row_offset, row_offset + len(cells))
                search = index.create_search(
                    None, SearchParams(self.k), {}, None, query_ids=query_ids
                )
                neighbors = search.find_neighbors()
            else:
                neighbors = index.search(points, self.k)
            row_offset += len(cells)
            yield self._tabulate_pairs(cells, neighbors, stored.cells[neighbors.ids])

    def run_on_cluster(
        self,
        scheduler: str,
        parts: Sequence[ParquetPart],
        stored_input: JoinInput,
        queries: Iterable[PointBatch] | None,
        notify: NoteCallback,
    ) -> Iterator[pl.DataFrame]:
        """Search the Parquet files `parts`, which the workers read."""
        from nearkin.distributed.files import find_nearest_in_files

        offsets = itertools.accumulate((part.row_count for part in parts), initial=0)
        parts_by_path = {
            part.path: (part, offset) for part, offset in zip(parts, offsets, strict=False)
        }
        batches_to_search, batches_to_tabulate = itertools.tee(
            batch for batch in self._limit_batch_size(queries or ()) if len(batch.cells)
        )
        excluded_count = sum(part.row_count for part in parts)
        for neighbors, neighbor_cells, query_cells in find_nearest_in_files(
            [part.path for part in parts if part.row_count],
            None if queries is None else (batch.points for batch in batches_to_search),
            self.k,
            scheduler=scheduler,
            read=functools.partial(stored_input.read_part, parts_by_path),
            metric=self.featurizer.metric,
            metric_params=self.featurizer.metric_params,
            recall=self.recall,
        ):
            if query_cells is None:
                query_cells = next(batches_to_tabulate).cells
            yield self._tabulate_pairs(query_cells, neighbors, neighbor_cells)
            excluded_count -= len(neighbors)
        if queries is None and excluded_count:
            notify(f"Rows excluded for missing values in the compared columns: {excluded_count:,}.")
