"""Exact search on a GPU. Only `index` can be imported without PyTorch."""
