"""The plan step: which cells and suites run, and why the others are left out. It downloads and runs nothing."""
