"""The default images, and the pinned toolchains that they share with the host runtime."""
