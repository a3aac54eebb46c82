"""The storage services, behind one small interface."""
