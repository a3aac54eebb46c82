"""Running a recorded cell again: as it was, with the user's edits, or with another framework version."""
