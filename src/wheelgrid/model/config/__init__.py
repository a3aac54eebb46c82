"""The two files that people write: the matrix file and the runner file."""
