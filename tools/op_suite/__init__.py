"""Runs the tests in test/opinfo, and reports on them."""
