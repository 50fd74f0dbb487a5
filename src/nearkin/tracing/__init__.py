"""Trace one query through the search engine: its distances, its votes and its tree traversal."""

from nearkin.tracing.record import Node, Step, Trace, TreeSearch, Vote
from nearkin.tracing.search import count_distances
from nearkin.tracing.tracer import trace

__all__ = ["Node", "Step", "Trace", "TreeSearch", "Vote", "count_distances", "trace"]
