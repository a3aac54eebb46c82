import demo


def test_answer():
    assert demo.answer() == 42
