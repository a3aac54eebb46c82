import unittest

import paddle
import paddle.distributed as dist
import paddlefleet_ops
from tests.multi_card_tests import ranks


class TestRanks(unittest.TestCase):
    def test_the_scaled_ranks_add_up(self):
        total = paddle.to_tensor([paddlefleet_ops.scale(dist.get_rank() + 1)])
        dist.all_reduce(total)
        print("rank", dist.get_rank(), "has", total.item())
        self.assertEqual(total.item(), 9)


if __name__ == "__main__":
    ranks.join()
    unittest.main()
