"""The kernels of approximate search.

`encoding` centers, rotates and quantizes every vector to bytes (`quantized`), so the other modules
work in Euclidean space only. In this package, a "distance" is an approximate squared distance in
that space unless it is called exact. `beam_search` (on a graph from `graph_build`) and `list_scan`
generate candidates, both with `fast_scan`. `search` runs them and re-ranks their candidates.
"""
