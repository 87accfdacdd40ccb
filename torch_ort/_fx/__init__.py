"""Hands FX graphs of ATen ops to the C++ rules. It knows no op by name."""
