"""The lock step: one framework wheel, one set of packages and one image for each cell, chosen once."""
