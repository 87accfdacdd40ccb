"""Runs the tests in tools/opinfo, and reports on them."""
