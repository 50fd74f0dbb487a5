"""Side-by-side benchmarks. `make bench` runs them; docs/benchmarks.md gives the method."""
