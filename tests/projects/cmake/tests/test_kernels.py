import os

import kernels


def test_the_cells_toolkit_compiled_it():
    major, minor = divmod(kernels.toolkit() // 10, 100)
    assert os.environ["WHEELGRID_CELL"].startswith(f"cu{major}{minor}-")
