"""Checks and times the workloads on each contender, and reports ratios."""
