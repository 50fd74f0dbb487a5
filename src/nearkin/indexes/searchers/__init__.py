"""Exact search algorithms. Each has a `Searcher`; `plan_*` functions estimate their costs."""
