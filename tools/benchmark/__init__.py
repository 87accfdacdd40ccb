"""Times test/workloads.py on each contender, and reports ratios."""
