import os
import shutil
import tempfile
import time
from pathlib import Path


def test_empties_the_temporary_folder():
    folders = [path for path in Path(tempfile.gettempdir()).glob("tmp*") if path.is_dir()]
    for folder in folders:
        shutil.rmtree(folder)
    assert not any(folder.exists() for folder in folders)


def test_leaves_a_forked_helper_behind():
    if not (child := os.fork()):
        os.closerange(0, 1024)
        time.sleep(5)
        os._exit(0)
    assert child > 0
