"""The publish step: the only one that holds storage credentials."""
