"""Fit the latency model to published measurements, and score it."""
