"""Estimate 32 distances at once from 4-bit codes, with lookup tables in registers.

A fast-scan block encodes 32 rows as residuals from one centroid, which is a graph vertex or the
center of an inverted list. Each nibble selects one of 16 codewords for a few coordinates. With w
the concatenated codewords, the estimate for a row is

    distance(query, centroid) + bias - 2 * gain * dot(w, query)

The bias holds every term that does not depend on the query. So the error grows only with the
query's distance from the centroid, and one set of tables serves all centroids with the same origin.

André, Kermarrec and Le Scouarnec, "Cache locality is not enough", VLDB 2015.
"""

import numpy as np

from nearkin.jit.simd import (
    F32,
    I32,
    U8,
    U16,
    Lanes,
    Pointer,
    State,
    broadcast,
    concatenate,
    emit_for,
    emit_if,
    make_constant,
    maximum,
    minimum,
    reduce_lanes,
    round_to_int32,
)
from nearkin.jit.structs import Struct, StructBuffer, float32_field, int64_field, pointer_field
from nearkin.kernels.ann.prefetch_queue import PrefetchQueue
from nearkin.kernels.ann.quantized import (
    FLOAT_LANE_COUNT,
    QuantizedQuery,
    QuantizedTable,
    move_to_origin,
)
from nearkin.kernels.integer_simd import VECTOR_BYTES, lookup_nibbles
from nearkin.utils.arrays import Array, allocate_aligned

BLOCK_SIZE = 32
CODEWORD_COUNT = 16
SIGNS_PER_NIBBLE = 4

# A block has float32 biases, bfloat16 gains, and then 32 bytes for each byte of a row's code.
BIASES_OFFSET = 0
GAINS_OFFSET = 128
NIBBLES_OFFSET = 192

TABLE_ERROR = 0.0022
"""Rounding the tables adds as much error as a centroid at this fraction of the query's norm."""

_MAX_TABLE_ENTRY = 31  # after a shift by as much, four entries add up within a byte
_CHUNK_BYTES = 512 * VECTOR_BYTES  # keeps sums within 16 bits


def compute_block_bytes(code_bytes: int) -> int:
    return NIBBLES_OFFSET + BLOCK_SIZE * code_bytes


def create_sign_codebook() -> Array:
    """Return the codebook in which bit i of a nibble is the sign of coordinate i."""
    bits = np.arange(CODEWORD_COUNT) >> np.arange(SIGNS_PER_NIBBLE)[:, None] & 1
    return (2 * bits - 1).astype(np.float32)


class LookupTables(Struct):
    """One query's dot products with the codewords, for each nibble."""

    codebook: Pointer = pointer_field(F32)  # (coordinate, codeword), shared by all nibbles
    nibble_count: Lanes = int64_field()  # a multiple of 8
    products: Pointer = pointer_field(F32)
    entries: Pointer = pointer_field(U8)  # quantized, in the lanes where blocks have that nibble
    entry_scale: Lanes = float32_field()

    @classmethod
    def allocate(cls, codebook: Array, dimension: int) -> StructBuffer:
        nibble_count = dimension // len(codebook)
        return cls.pack(
            codebook=codebook,
            nibble_count=nibble_count,
            products=allocate_aligned((nibble_count, CODEWORD_COUNT), np.float32),
            entries=allocate_aligned((nibble_count, BLOCK_SIZE), np.uint8),
        )


def load_codebook(codebook: Pointer, subvector_size: int) -> list[Lanes]:
    """Return, for each coordinate of a subvector, its value in all codewords."""
    return [codebook.load(i * CODEWORD_COUNT, CODEWORD_COUNT) for i in range(subvector_size)]


def fill_lookup_tables(tables: LookupTables, values: Pointer, subvector_size: int) -> None:
    """Tabulate a query's `values`, with `subvector_size` coordinates per nibble."""
    products = tables.products
    entries = tables.entries
    nibble_count = tables.nibble_count
    codebook = load_codebook(tables.codebook, subvector_size)

    def compute_four_products(first_nibble: Lanes, *maxima: Lanes) -> State:
        updated_maxima = []
        for offset, previous_maximum in enumerate(maxima):
            nibble = first_nibble + offset
            start = nibble * subvector_size
            terms = [row * values.load(start + i) for i, row in enumerate(codebook)]
            product = sum(terms[1:], terms[0])
            products.store(nibble * CODEWORD_COUNT, product)
            updated_maxima.append(maximum(abs(product), previous_maximum))
        return updated_maxima

    initial = [make_constant([1e-20] * FLOAT_LANE_COUNT, F32)] * 4
    maxima = emit_for(0, nibble_count, 4, initial, compute_four_products)
    entry_scale = reduce_lanes(maximum, concatenate(maxima)) / _MAX_TABLE_ENTRY
    tables.entry_scale = entry_scale
    inverse_scale = 1 / entry_scale

    def quantize_four_tables(first_nibble: Lanes) -> None:
        # The tables of one vector's low nibbles come before those of its high nibbles.
        for offset, slot in enumerate((0, 2, 1, 3)):
            product = products.load((first_nibble + offset) * CODEWORD_COUNT, CODEWORD_COUNT)
            table = (round_to_int32(product * inverse_scale) + _MAX_TABLE_ENTRY).astype(U8)
            entries.store((first_nibble + slot) * BLOCK_SIZE, broadcast(table, BLOCK_SIZE))

    emit_for(0, nibble_count, 4, [], quantize_four_tables)


def match_origin(
    tables: LookupTables,
    query: QuantizedQuery,
    centroids: QuantizedTable,
    index: Lanes,
    subvector_size: int,
) -> None:
    """Make `query` and its `tables` relative to the origin of the centroid at `index`."""

    def move_query() -> None:
        move_to_origin(query, centroids, origin_index)
        fill_lookup_tables(tables, query.offsets, subvector_size)

    (origin_index,) = emit_if(
        centroids.origin_mask != 0,
        lambda: [centroids.get_origin_index(index)],
        lambda: [query.origin_index],
    )
    emit_if(origin_index != query.origin_index, move_query)


class BlockScanner:
    """Holds the parameters of a query's tables in registers for a loop over blocks."""

    def __init__(self, tables: LookupTables) -> None:
        self._entries = tables.entries
        self._nibble_bytes = tables.nibble_count * (BLOCK_SIZE // 2)
        self._tables = tables
        self._total_shift = (tables.nibble_count * _MAX_TABLE_ENTRY).astype(I32)

    def estimate_distances(
        self,
        block: Pointer,
        centroid_distance: Lanes,
        margin: Lanes | None = None,
        next_block: Pointer | None = None,
        queue: PrefetchQueue | None = None,
    ) -> Lanes:
        """Return the distances of the rows in `block`, prefetching `next_block` or from `queue`.

        Each is lowered by `margin` times its gain. With sign codes, the standard error of an
        estimate is about 1.2 * sqrt(centroid_distance) times its gain.
        """

        def prefetch_line(offset: Lanes | int) -> None:
            if next_block is not None:
                (next_block + offset).prefetch()

        for line_offset in range(0, NIBBLES_OFFSET, VECTOR_BYTES):
            prefetch_line(line_offset)

        def add_two_vectors(start: Lanes, pair_sums: Lanes, odd_sums: Lanes) -> State:
            if queue is not None:
                queue.prefetch_lines(2)
            lookups = []
            for offset in (start, start + VECTOR_BYTES):
                codes = block.load(NIBBLES_OFFSET + offset, VECTOR_BYTES)
                prefetch_line(NIBBLES_OFFSET + offset)
                low_table = self._entries.load(2 * offset, VECTOR_BYTES)
                high_table = self._entries.load(2 * offset + VECTOR_BYTES, VECTOR_BYTES)
                lookups.append(lookup_nibbles(low_table, codes & 15))
                lookups.append(lookup_nibbles(high_table, codes >> 4))
            words = ((lookups[0] + lookups[1]) + (lookups[2] + lookups[3])).view(U16)
            return pair_sums + words, odd_sums + (words >> 8)

        def add_chunk(start: Lanes, sums: Lanes) -> State:
            stop = minimum(start + _CHUNK_BYTES, self._nibble_bytes)
            zeros = [make_constant([0] * 32, U16)] * 2
            pair_sums, odd_sums = emit_for(start, stop, 2 * VECTOR_BYTES, zeros, add_two_vectors)
            even_sums = pair_sums - (odd_sums << 8)
            by_row = concatenate([even_sums, odd_sums], [i // 2 + i % 2 * 32 for i in range(64)])
            return [sums + by_row[:BLOCK_SIZE].astype(I32) + by_row[BLOCK_SIZE:].astype(I32)]

        initial = [broadcast(-self._total_shift, BLOCK_SIZE)]
        (sums,) = emit_for(0, self._nibble_bytes, _CHUNK_BYTES, initial, add_chunk)
        biases = (block + BIASES_OFFSET).view(F32).load(0, BLOCK_SIZE)
        gains = ((block + GAINS_OFFSET).view(U16).load(0, BLOCK_SIZE).astype(I32) << 16).view(F32)
        sum_factor = self._tables.entry_scale * -2.0
        distances = centroid_distance + biases + gains * sum_factor * sums.astype(F32)
        return distances if margin is None else distances - gains * margin
