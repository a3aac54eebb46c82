"""`wheelgrid init`: reading a project, and writing its first files."""
