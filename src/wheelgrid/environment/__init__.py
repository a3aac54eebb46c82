"""Where a cell runs: its work folder, runtime and image."""
