"""Errors, files, globs and secrets: what every layer may use."""
