"""Estimation of paired gains with confidence intervals, and rendering of the report."""
