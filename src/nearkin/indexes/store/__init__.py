"""The stored rows of an index: immutable segments, ids and tombstones."""
