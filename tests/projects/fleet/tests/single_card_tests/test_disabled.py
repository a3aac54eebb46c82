def test_never_runs():
    raise AssertionError("the skip list names this file")
