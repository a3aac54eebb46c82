"""Buckets, and reading what was published to them."""
