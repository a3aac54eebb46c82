import unittest


class Test(unittest.TestCase):
    def test_one_part_is_skipped(self):
        for number in range(2):
            with self.subTest(number):
                if number:
                    self.skipTest("odd")


unittest.main()
