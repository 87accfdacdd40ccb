"""Compiles the op table into C++. The build runs it as `python -m codegen OUTPUT_FOLDER`."""
