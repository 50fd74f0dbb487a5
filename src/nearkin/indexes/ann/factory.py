"""Creates and serializes the segments of an approximate index."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from nearkin.indexes.ann.config import ANNConfig
from nearkin.indexes.ann.encoder import VectorEncoder
from nearkin.indexes.ann.graph import Graph
from nearkin.indexes.ann.graph_repair import repair_graph
from nearkin.indexes.ann.searcher import ANNSearcher
from nearkin.indexes.ann.segment import MIN_ROW_COUNT, ANNDiskSegment, ANNSegment, get_ann_searcher
from nearkin.indexes.disk import DiskRows
from nearkin.indexes.disk.segment import DiskSegment
from nearkin.indexes.planner import cost_model
from nearkin.indexes.store.merging import SegmentRun, merge_run
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.segment_factory import SegmentFactory
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.utils.arrays import EMPTY_INTS, Ints, Rows
from nearkin.utils.parallel import get_thread_count
from nearkin.utils.state import ExternalValue, StateDict, check_state, get_checked_array
from nearkin.utils.validation import MAX_ROWS

_MAX_TAIL_SCAN_NS = 2.5e4


@dataclass(frozen=True)
class ANNSegmentFactory(SegmentFactory):
    """A structure depends on its removed rows, so a state has one repaired or rebuilt."""

    is_approximate: ClassVar[bool] = True
    ann_config: ANNConfig
    is_lazy: bool
    """Whether segments stay exact until their queries amortize a structure."""
    min_row_count: int = MIN_ROW_COUNT
    """The size from which a new segment gets a structure."""

    def get_tail_factory(self, row_count: int, feature_count: int) -> SegmentFactory:
        """Small later segments stay exact: they are merged again before a structure amortizes."""
        scan_cost = cost_model.estimate_portable_scan_cost(row_count, feature_count, k=0)
        return self if scan_cost > _MAX_TAIL_SCAN_NS else self._exact_factory

    @functools.cached_property
    def _exact_factory(self) -> SegmentFactory:
        return replace(self, min_row_count=MAX_ROWS + 1)

    def estimate_build_cost(self, row_count: int, feature_count: int) -> float:
        cost = super().estimate_build_cost(row_count, feature_count)
        if row_count >= self.min_row_count:
            cost += cost_model.estimate_graph_build_cost(row_count, feature_count, 0)
        return cost

    def create_segment(
        self, transformed_rows: Rows, ids: Ints, n_jobs: int | None, state: StateDict | None = None
    ) -> Segment:
        if state is None or state.get("structure") is None:
            vectors = VectorStore.from_rows(self.metric, transformed_rows, ids)
            return ANNSegment(
                vectors, self.ann_config, self.is_lazy, n_jobs, None, self.min_row_count
            )
        offsets = get_checked_array(state, "copies", np.int64, (None,))
        if len(offsets):
            is_valid = offsets[0] == 0 and offsets[-1] == len(ids) and (np.diff(offsets) > 0).all()
            check_state(is_valid, "the runs of identical rows do not cover the ids")
            transformed_rows = transformed_rows[offsets[:-1]]
        vectors = VectorStore.from_rows(self.metric, transformed_rows, ids, offsets)
        return ANNSegment(vectors, self.ann_config, self.is_lazy, n_jobs, state["structure"])

    def create_disk_segment(
        self, source: DiskRows, ids: Ints | None, n_jobs: int | None, state: StateDict | None = None
    ) -> DiskSegment:
        create_block = self.create_temporary_segment
        if self.is_lazy:
            return DiskSegment(source, self.metric, create_block, ids)
        structure = None
        # A structure over deduplicated rows numbers them differently from a disk segment.
        if state is not None and not len(state.get("copies", ())):
            structure = state.get("structure")
        return ANNDiskSegment(
            source, self.metric, create_block, ids, self.ann_config, n_jobs, structure
        )

    def get_segment_state(
        self, segment: Segment, store: SegmentStore, n_jobs: int | None
    ) -> StateDict:
        searcher = get_ann_searcher(segment)
        if searcher is None:
            return super().get_segment_state(segment, store, n_jobs)
        vectors = searcher.generator.vectors
        if len(store.live_ids.filter(vectors.ids)) == len(vectors.ids):
            structure = searcher.get_state(n_jobs)
        elif (repaired := self._repair_structure(searcher, store, n_jobs)) is not None:
            vectors, structure = repaired
        else:
            run = merge_run(SegmentRun((segment,), ()), store.live_ids, self, n_jobs)
            return self.get_segment_state(run.segments[0], store, n_jobs)
        is_as_given = not (len(vectors.duplicate_offsets) or store.raw_blocks)
        return {
            "ids": vectors.ids,
            "rows": vectors.rows if is_as_given else store.get_rows(vectors.ids),
            "copies": vectors.duplicate_offsets,
            "structure": structure,
        }

    def _repair_structure(
        self, searcher: ANNSearcher, store: SegmentStore, n_jobs: int | None
    ) -> tuple[VectorStore, StateDict] | None:
        """Return the live rows and their structure's state, or None if that needs a build."""
        graph = searcher.generator
        if not isinstance(graph, Graph):  # the centroid of a short list would reveal its rows
            return None
        repaired = repair_graph(graph, store.live_ids.mask, get_thread_count(n_jobs))
        if repaired is None:
            return None
        vectors, graph_state = repaired
        # The encoder's center and origins depend on the removed rows. The edges need no encoder.
        rng = np.random.default_rng([self.ann_config.seed, vectors.first_id])
        max_dimension = graph.encoder.dimension
        encoder = VectorEncoder.fit(vectors, rng, allow_pca=True, max_dimension=max_dimension)
        return vectors, searcher.get_state(n_jobs) | {
            "finder": graph_state | {"placer": encoder.get_state()},
            "calibration": None,  # with the new encoder, the old one would miss the recall
        }

    def get_disk_segment_state(
        self, segment: DiskSegment, store: SegmentStore, n_jobs: int | None
    ) -> StateDict:
        state = super().get_disk_segment_state(segment, store, n_jobs)
        searcher = get_ann_searcher(segment)
        if searcher is None:
            return state
        if len(state["ids"]) == len(segment.source):
            return state | {"copies": EMPTY_INTS, "structure": searcher.get_state(n_jobs)}

        def rebuild_structure() -> StateDict | None:
            source = DiskRows(state["rows"].materialize(), memory=state["memory"])
            rebuilt = get_ann_searcher(self.create_disk_segment(source, state["ids"], n_jobs))
            return None if rebuilt is None else rebuilt.get_state(n_jobs)

        # A pickle names the original files, so its structure is rebuilt when it is loaded.
        return state | {"copies": EMPTY_INTS, "structure": ExternalValue(None, rebuild_structure)}


def get_ann_config(store: SegmentStore) -> ANNConfig:
    assert isinstance(store.factory, ANNSegmentFactory)
    return store.factory.ann_config


def replace_ann_config(
    store: SegmentStore, config: ANNConfig, keep_calibration: bool
) -> SegmentStore:
    """Return a store with the same rows and structures that searches by `config`."""
    assert isinstance(store.factory, ANNSegmentFactory)
    segments = []
    for segment in store.segments:
        assert isinstance(segment, ANNSegment)
        segments.append(segment.replace_config(config, keep_calibration))
    disk_segment = store.disk_segment
    if isinstance(disk_segment, ANNDiskSegment):
        disk_segment = disk_segment.replace_config(config, keep_calibration)
    factory = replace(store.factory, ann_config=config)
    # Merges in progress use the old config. The next update starts them again.
    return replace(
        store, factory=factory, segments=tuple(segments), disk_segment=disk_segment, merges=()
    )
