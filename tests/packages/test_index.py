import pytest
from packaging.tags import Tag, compatible_tags, cpython_tags

from wheelgrid.packages.index import Target

PLATFORMS = [
    "manylinux_2_18_x86_64",
    "manylinux_2_17_x86_64",
    "manylinux2014_x86_64",
    "manylinux_2_5_x86_64",
    "manylinux1_x86_64",
    "linux_x86_64",
]


@pytest.mark.parametrize(("python", "minor"), [("3.10", 10), ("3.14t", 14), ("3.15", 15)])
def test_tags_rank_as_installers_rank_them(python, minor):
    target, abi = Target(python, "x86_64", "2.18"), f"cp{python.replace('.', '')}"
    tags = [*cpython_tags((3, minor), [abi], PLATFORMS), *compatible_tags((3, minor), f"cp3{minor}", PLATFORMS)]
    ranks = [target.rank([tag]) for tag in dict.fromkeys(tags)]
    assert ranks == sorted(set(ranks))
    misfits = [
        *(Tag(f"cp3{minor}", abi, platform) for platform in ("manylinux_2_19_x86_64", "linux_aarch64", "any")),
        Tag(f"cp3{minor + 1}", "abi3", "linux_x86_64"),
        Tag("py2", "none", "any"),
    ]
    assert target.rank(misfits) is None
    assert target.rank([*misfits, *reversed(tags)]) == ranks[0]
