"""A package, so that SeaweedFS stops when these tests are over."""
