from greeter._native import greet

__all__ = ["greet"]
