"""Compile kernels ahead of their first use, into the cache or for a wheel.

The signatures of kernels are not declared. Worker processes (`pool`, `worker`) run the small jobs
in `workloads`, which call every kernel as the library does.
"""
