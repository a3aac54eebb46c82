from .. import __file__ as package
from .. import answer


def test_inside():
    assert answer() == 42
    assert "site-packages" in package
