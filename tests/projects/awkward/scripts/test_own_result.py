import unittest


class Quiet(unittest.TextTestResult):
    def addSuccess(self, test):
        self.stream.write("+")


class Test(unittest.TestCase):
    def test_sum(self):
        self.assertEqual(1 + 1, 2)


unittest.main(testRunner=unittest.TextTestRunner(resultclass=Quiet))
