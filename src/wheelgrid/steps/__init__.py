"""The steps of a run. None imports another; they meet in the run folder."""
