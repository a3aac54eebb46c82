"""Checks judge what the readers found, and yield findings."""
