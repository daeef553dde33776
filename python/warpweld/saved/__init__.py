"""Saved models: `writer` makes a file of an exported program, and `loader` a callable of the file."""
