"""Services that take wheels through an API of their own: package indexes, and GitHub's releases."""
