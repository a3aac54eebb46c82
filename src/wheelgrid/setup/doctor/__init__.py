"""`wheelgrid doctor`: what would stop a run on this host."""
