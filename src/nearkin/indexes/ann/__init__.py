"""Approximate indexes.

`named` has the public classes. Each large segment has an `ANNSearcher`, which turns the requested
recall into search parameters (`calibration`) and runs a `CandidateGenerator` (`graph` or
`inverted_lists`) with them. A query that the generator gives up on is searched exactly.
"""
