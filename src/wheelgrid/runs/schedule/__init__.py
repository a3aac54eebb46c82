"""Ordering the cells' builds and tests, and running them here or on a cluster."""
