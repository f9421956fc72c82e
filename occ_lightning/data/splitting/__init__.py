"""Divides a dataset into training, validation and test splits without leakage."""
