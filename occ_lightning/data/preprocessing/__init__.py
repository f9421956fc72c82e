"""Fits preprocessors to training rows, and encodes raw inputs as network inputs."""
