"""The user's checkout: reading it, and copying it. Nothing here writes to it."""
