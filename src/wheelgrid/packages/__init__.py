"""Python packages: indexes, resolving and downloads."""
