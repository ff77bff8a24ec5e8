"""Benchmarks beside the peer, stock TRL."""
