import unittest

import pytest


class TestParts(unittest.TestCase):
    def test_one_part_is_skipped(self):
        for number in range(3):
            with self.subTest(number):
                if number == 1:
                    self.skipTest("odd")
                self.assertEqual(number % 2, 0)


@pytest.mark.xfail(reason="known")
def test_fails_as_expected():
    raise ValueError


@pytest.mark.xfail(reason="known")
def test_passes_all_the_same():
    assert 1 + 1 == 2


@pytest.mark.parametrize("text", ["a::b", "x/y.py", "[", "new\nline", "café", ""])
def test_odd_ids(text):
    assert isinstance(text, str)


def test_records_odd_properties(request):
    loop = []
    loop.append(loop)
    request.node.user_properties += [("nan", float("nan")), ("loop", loop), ("keys", {(1, 2): 3}), ("bytes", b"\xff")]
    assert len(request.node.user_properties) == 4
