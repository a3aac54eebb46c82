import htpy as h

from wheelgrid.model.compiles import CompiledFile
from wheelgrid.model.records import BuiltWheel
from wheelgrid.report.compiles import slowest_files


def test_a_file_is_shown_with_its_cost_and_its_miss_and_its_name_stays_text():
    wheel = BuiltWheel(name="a-1-py3-none-any.whl", sha256="0" * 64, built_by="local")
    assert slowest_files(wheel) is None
    steps = {"steps_run": ("cicc compute_90", "host"), "steps_cached": 4}
    file = CompiledFile(
        source="<b>.cu", seconds=65, peak_memory=2_500_000_000, missed_because="changed: <i>.h", **steps
    )
    page = str(h.div[slowest_files(wheel.changed(files=(file,)))])
    for text in ("&lt;b&gt;.cu", "1m05s", "2.33 GiB", "4 of 6", "changed: &lt;i&gt;.h"):
        assert text in page


def test_the_flag_that_kept_a_file_out_of_the_cache_is_shown_however_quick_the_file_was():
    slow = [CompiledFile(source=f"{number}.cu", seconds=60, peak_memory=1) for number in range(10)]
    quick = CompiledFile(source="a.c", seconds=1, peak_memory=1, missed_because="-f<x> is not cached", as_written=True)
    wheel = BuiltWheel(name="a-1-py3-none-any.whl", sha256="0" * 64, built_by="local")
    assert "Kept out" not in str(h.div[slowest_files(wheel.changed(files=slow))])
    page = str(h.div[slowest_files(wheel.changed(files=(*slow, quick)))])
    assert "-f&lt;x&gt; is not cached" in page and "a.c" in page
