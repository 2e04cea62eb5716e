"""Accuracy evaluation, latency benchmarks and the privacy audit.

This file imports nothing, because `fvedge bench` must set the CPU affinity before any numerical library is loaded.
"""
