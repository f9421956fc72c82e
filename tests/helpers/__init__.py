"""Data generators, assertions and user-style classes that several test modules share."""
