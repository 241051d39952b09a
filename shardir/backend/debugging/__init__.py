"""Variants of a rank's step for the profiler and for anomaly detection, built when first needed."""
