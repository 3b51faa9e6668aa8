"""Servers, the fault proxy and worker processes, for tests and benchmarks alike."""
