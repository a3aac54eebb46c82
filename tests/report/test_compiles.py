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
