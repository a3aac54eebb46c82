"""Where a cell's commands run: in Docker, or on the host."""
