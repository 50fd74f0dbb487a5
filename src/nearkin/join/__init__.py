"""`nearest_rows`: the k-nearest-neighbor join of two tables, or of a table with itself."""
