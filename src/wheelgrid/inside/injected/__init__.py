"""What is loaded into the user's own Python during a suite."""
