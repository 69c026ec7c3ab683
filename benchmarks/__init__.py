"""Benchmarks. `docs/benchmarks.md` gives the method."""
