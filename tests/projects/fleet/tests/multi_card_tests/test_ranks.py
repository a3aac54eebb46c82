import os

import paddlefleet_ops


def test_each_rank_scales_its_number():
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    assert paddlefleet_ops.scale(rank) == 3 * rank
