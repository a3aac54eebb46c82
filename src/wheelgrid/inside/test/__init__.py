"""Running a suite, reading its reports, and the checks of the GPU."""
