"""The nightly CE (continuous evaluation) run, its history, and the last lock that was green."""
