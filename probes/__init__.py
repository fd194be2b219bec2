"""Measures the machine and describes it as `Hardware`."""
