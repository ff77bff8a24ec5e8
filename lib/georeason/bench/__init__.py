"""Benchmarks beside the peer, stock TRL or transformers."""
