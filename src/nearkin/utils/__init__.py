"""General utilities that know nothing of search."""
