"""Converts checkpoints, configs and studies of older format versions as they are read."""
