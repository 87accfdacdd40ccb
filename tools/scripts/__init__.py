"""The tools that are one file each."""
