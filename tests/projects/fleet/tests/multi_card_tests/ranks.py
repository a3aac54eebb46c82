import os

import paddle.distributed as dist


def join():
    """Only a script's own start calls this, so pytest would run the tests with no group."""
    assert all(os.environ[f"FLAGS_{name}_deterministic"] == "1" for name in ("embedding", "cudnn"))
    dist.init_parallel_env()
