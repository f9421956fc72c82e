"""Benchmarks for `occ bench`, which time this package and plain PyTorch in one process."""
