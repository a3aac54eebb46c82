import greeter
import pytest


def test_greet():
    assert greeter.greet("/usr") == "hello usr 1"
    with pytest.raises(OSError, match="No such file"):
        greeter.greet("/nowhere")
