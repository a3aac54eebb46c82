import plotter  # noqa: F401
