"""Traces a function into a graph of ATen ops that holds for all sizes of its dynamic axes."""
