"""The test step: the installed wheel's suites, on leased GPUs."""
