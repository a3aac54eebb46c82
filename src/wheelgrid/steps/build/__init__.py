"""The build step: one wheel, from a private copy of the source in a fresh environment."""
