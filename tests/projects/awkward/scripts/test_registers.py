checks = []


@checks.append
def test_sum():
    assert 1 + 1 == 2


for check in checks:
    check()
