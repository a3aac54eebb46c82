"""The wrapper in front of each compiler, and its cache."""
