"""The runtimes that take a model as a file. Each module imports its optional packages."""
