"""Benchmark comparisons for the fused output layer."""
