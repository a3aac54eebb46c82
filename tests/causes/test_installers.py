import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

UV = "UV_HTTP_RETRIES=0 UV_HTTP_TIMEOUT=1 uv pip install --no-config --target installed"
PIP = "python -m pip install --disable-pip-version-check --retries 1 --timeout 0.2 --target installed"


@pytest.fixture
def index():
    """An index that answers /STATUS/ with that status, and /silent/ not at all."""
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (behaviour := self.path.split("/")[1]) == "silent":
                finished.wait()
            else:
                self.send_error(int(behaviour))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        finished.set()
        server.shutdown()


@pytest.mark.parametrize("installer", [f"{UV} --offline", PIP], ids=["uv", "pip"])
def test_no_solution_is_the_users_fault(cause_of, installer):
    cause = cause_of(f"mkdir wheels; {installer} --no-index --find-links wheels absent==1")
    assert "absent==1" in cause.text
    assert not cause.infrastructure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("installer", "behaviour", "expected", "infrastructure"),
    [
        pytest.param(UV, "503", "503 Service Unavailable", True, id="uv-503"),
        pytest.param(UV, "silent", "timed out", True, id="uv-silent"),
        pytest.param(UV, "404", "absent was not found", False, id="uv-404"),
        pytest.param(PIP, "silent", "timed out", True, id="pip-silent"),
    ],
)
def test_index_trouble(cause_of, index, installer, behaviour, expected, infrastructure):
    cause = cause_of(f"{installer} --index-url {index}/{behaviour} absent")
    assert expected in cause.text
    assert cause.infrastructure == infrastructure


def test_backend_error_quoted_by_uv(cause_of):
    files = {
        "p/pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]\n',
        "p/b.py": "import absent\n",
    }
    cause = cause_of(f"{UV} --offline --no-build-isolation ./p", files)
    assert cause.text.startswith("p/b.py:1: ModuleNotFoundError: No module named 'absent'\nAdd ")
