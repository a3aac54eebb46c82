"""The audit step."""
