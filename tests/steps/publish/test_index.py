import json

import pytest
from steps.publish.runs import CELL, QUICK, clone, commit, git, make_cell, make_run, wheel_name
from steps.publish.visitor import get, links, whole_wheels

from wheelgrid.base.errors import CellError, ConfigError
from wheelgrid.machine.progress import Notice
from wheelgrid.storage.published import fetch_last_published

FOLDER = "simple/demo-ops/"
ALIAS = "latest/demo-ops/index.html"


def last_published(run, into, cell=CELL):
    return fetch_last_published(run.plan.publications[0], make_cell(cell), {}, into, backoff=QUICK)


def test_wheels_come_first_and_the_alias_last(checkout, place, server):
    make_run(checkout, place, cells=[CELL, "cu129-py312-x86_64"], to="{cuda}/", latest="latest/{cuda}/").publish()
    keys = [request.key for request in server.writes if "/pending/" not in request.key]
    stages = [3 if "latest/" in k else 2 if k.endswith(("/", ".html")) else int(k[-4:] != ".whl") for k in keys]
    assert stages == sorted(stages)
    assert set(stages) == {0, 1, 2, 3}
    for page in ("cu130/", "cu130/demo-ops/"):
        assert server.objects[page] == server.objects[f"{page}index.html"]
        assert server.objects[page].content_type == "text/html"


def test_other_tools_wheels_stay_listed_and_are_never_downloaded(checkout, place, server):
    hashed, bare, remote = wheel_name("0.1"), wheel_name("0.2+old"), wheel_name("0.3")
    page = f'<a href="{hashed}#sha256={"a" * 64}" data-yanked>x</a><a href="https://cdn.example/{remote}">{remote}</a>'
    for key, data in {hashed: b"1", bare: b"2", "index.html": page.encode(), "": b"", "../x": b""}.items():
        server.store("simple/other/x.whl" if key == "../x" else FOLDER + key, data)
    for version in "12":
        make_run(checkout, place, version).publish()
    listed = links(place)
    assert set(listed) == {hashed, bare, remote, wheel_name("1"), wheel_name("2")}
    assert (listed[hashed].digests, listed[hashed].is_yanked) == ({"sha256": "a" * 64}, True)
    assert b'href="other/"' in get(f"{place.url}simple/")
    assert not [request for request in server.requests if request.key in (FOLDER + hashed, FOLDER + bare)]

    server.store(FOLDER + hashed, b"replaced")
    del server.objects[FOLDER + bare]
    make_run(checkout, place, "3").publish()
    assert links(place)[hashed].digests == {}
    assert bare not in links(place)


def test_a_lost_page_is_made_again_with_its_hashes(checkout, place, server):
    make_run(checkout, place, "1").publish()
    del server.objects[FOLDER], server.objects[f"{FOLDER}index.html"]
    make_run(checkout, place, "2").publish()
    assert whole_wheels(place) == {wheel_name("1"), wheel_name("2")}


def test_a_name_freed_by_hand_gets_new_sidecars(checkout, place, server):
    make_run(checkout, place, content="bad").publish()
    del server.objects[FOLDER + wheel_name()]
    make_run(checkout, place, content="good").publish()
    assert whole_wheels(place) == {wheel_name()}


def test_a_later_push_of_the_same_bytes_keeps_the_first_record_and_lock(checkout, place, server):
    first = make_run(checkout, place)
    first.publish()
    commit(checkout)
    assert make_run(checkout, place, lock_note="later").publish().written == ()
    assert whole_wheels(place) == {wheel_name()}
    assert json.loads(server.objects[f"{FOLDER}{wheel_name()}.cell.json"].data)["commit"] == first.plan.commit


def test_cells_that_make_the_same_wheel_share_it(checkout, place, tmp_path):
    cells = [CELL, "cu130-py313-x86_64"]
    run = make_run(checkout, place, cells=cells, latest="latest/")
    run.publish()
    assert [last_published(run, tmp_path, cell).name for cell in cells] == [wheel_name()] * 2


def test_stored_formats_carry_a_version(checkout, place, server):
    run = make_run(checkout, place, latest="latest/", cache=True)
    (run.wheel.parent / "objects.tar").write_bytes(b"objects")
    run.publish()
    assert {json.loads(o.data)["format"] for key, o in server.objects.items() if key.endswith(".json")} == {1}
    page = server.objects[FOLDER].data
    server.store(FOLDER, page.replace(b'"wheelgrid:format" content="1"', b'"wheelgrid:format" content="2"'))
    with pytest.raises(ConfigError, match="Upgrade wheelgrid"):
        make_run(checkout, place, "2").publish()


@pytest.mark.parametrize(
    ("options", "times"),
    [((), [300, 200, 100]), (("--depth=1",), [100, 200, 300]), (("--depth=1",), [100, 100])],
    ids=["full clones with a wrong clock", "shallow clones", "shallow parent and child of one second"],
)
@pytest.mark.slow
def test_latest_never_moves_backwards(checkout, place, server, options, times):
    runs = []
    for number, time in enumerate(times):
        commit(checkout, 1_700_000_000 + time)
        runs.append(make_run(clone(checkout, *options), place, f"{number}", to="{commit}/", latest="latest/"))
    for run in (runs[0], runs[-1], *runs):
        run.publish()
        if run is runs[-1] or whole_wheels(place, f"{runs[-1].plan.commit}/demo-ops/"):
            assert whole_wheels(place, ALIAS) == {runs[-1].wheel.name}
    assert any(isinstance(event, Notice) and "stays at" in event.text for event in runs[0].progress)
    assert sum("/.wheelgrid/latest/" in key for key in server.objects) == 1


def test_latest_follows_rewritten_history(checkout, place):
    commit(checkout, 1_700_000_100)
    make_run(checkout, place, "2", latest="latest/").publish()
    git(checkout, "commit", "--amend", "--allow-empty", "-m", "Amended", time=1_700_000_200)
    make_run(checkout, place, "1", latest="latest/").publish()
    assert whole_wheels(place, ALIAS) == {wheel_name("1")}


def test_two_matrices_of_one_commit_share_an_alias(checkout, place):
    for version, cell in [("1+a", CELL), ("1+b", "cu130-py312-aarch64"), ("2+a", CELL)]:
        make_run(checkout, place, version, cells=[cell], latest="latest/").publish()
    assert whole_wheels(place, ALIAS) == {wheel_name("1+b"), wheel_name("2+a")}


def test_the_last_published_wheel_must_exist_be_unique_and_match_its_hash(checkout, place, server, tmp_path):
    run = make_run(checkout, place)
    with pytest.raises(CellError, match="lists no wheel"):
        last_published(run, tmp_path)
    run.publish()
    assert last_published(run, tmp_path).name == wheel_name()
    server.store(FOLDER + wheel_name(), b"other")
    with pytest.raises(CellError, match="differs from the hash"):
        last_published(run, tmp_path / "into")
    assert list((tmp_path / "into").iterdir()) == []
    make_run(checkout, place, package="other_ops").publish()
    with pytest.raises(CellError, match="several packages"):
        last_published(run, tmp_path)


def test_a_damaged_or_unreachable_cache_is_a_miss(checkout, place, server, tmp_path):
    run = make_run(checkout, place, cache=True)
    run.publish()
    wheel = run.record.wheel

    def fetch():
        return run.cache.fetch_wheel(wheel.key, tmp_path / "into")

    for fault in (503, "drop", "truncate"):
        server.fault = lambda request, fault=fault: fault
        assert fetch() is None
    server.fault = lambda request: None
    for key in (f"cache/wheels/{wheel.sha256}.whl", f"cache/wheels/{wheel.key}.json"):
        server.store(key, b"damaged")
        assert fetch() is None
    assert not (tmp_path / "into" / wheel.name).exists()


def test_the_newest_push_keeps_its_objects_in_the_cache(checkout, place, server, tmp_path):
    for time in (100, 300, 200):
        commit(checkout, 1_700_000_000 + time)
        run = make_run(checkout, place, f"{time}", cache=True)
        (run.wheel.parent / "objects.tar").write_text(f"{time}")
        run.publish()
    assert run.cache.fetch_objects(CELL, tmp_path / "objects.tar")
    assert (tmp_path / "objects.tar").read_text() == "300"
    assert sum(key.endswith(".tar") for key in server.objects) == 1


def test_a_bos_folder_may_be_called_v1(checkout, place):
    make_run(checkout, place, to="v1/").publish()
    assert whole_wheels(place, "v1/demo-ops/") == {wheel_name()}
