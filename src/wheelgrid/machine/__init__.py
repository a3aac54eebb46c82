"""This host: its cache, network, GPUs and logs."""
