import plain


def test_twice():
    assert plain.twice(21) == 42
