"""Running the backend, with the compilers wrapped and the driver's stub at hand, and repairing its wheel."""
