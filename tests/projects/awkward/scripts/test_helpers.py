import io
import os
import subprocess
import sys
import unittest
from unittest import mock


class Fails(unittest.TestCase):
    def check(self):
        self.fail()


class Test(unittest.TestCase):
    def test_a_case_that_is_meant_to_fail(self):
        self.assertFalse(Fails("check").run().wasSuccessful())
        self.assertFalse(unittest.TextTestRunner(io.StringIO()).run(Fails("check")).wasSuccessful())

    def test_a_child_that_is_meant_to_fail(self):
        self.assertEqual(subprocess.run([sys.executable, __file__, "Fails.check"]).returncode, 1)

    def test_with_no_environment_and_no_files(self):
        with mock.patch.dict(os.environ, clear=True), mock.patch("builtins.open"), self.subTest():
            self.assertFalse(os.environ)


unittest.main()
