"""What runs inside an image, under the cell's Python. It needs only the standard library of Python 3.9."""
