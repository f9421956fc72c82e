"""Readers that turn a file, a directory or an in-memory object into a `RawDataset`."""
