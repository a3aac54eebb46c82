import pytest


def test_an_extension_needs_an_extra():
    with pytest.raises(ModuleNotFoundError, match="plotter"):
        import tiny._moody  # noqa: F401
