import pytest

from wheelgrid.causes import explain_text

SOURCES = {
    "a.cc": "int main() {}\n",
    "greedy.cc": "#include <new>\nint main() { return !operator new(1ull << 60); }\n",
    # Stands in for a tool that the kernel kills for its memory.
    "killed/cc1plus": "#!/bin/sh\nkill -9 $$\n",
}


@pytest.mark.parametrize(
    "command",
    [
        "kill -9 $$",
        "sh killed/cc1plus; exit 1",
        "chmod +x killed/cc1plus; g++ -B killed -c a.cc",
        "g++ greedy.cc; ulimit -c 0; ./a.out",
        "ulimit -v 80000 -c 0; g++ -c -include regex -include iostream a.cc",
        "python -c 'bytearray(1 << 60)'",
        'python -c \'import subprocess; subprocess.run(["sh", "killed/cc1plus", "x" * 9000], check=True)\'',
    ],
)
def test_out_of_memory(cause_of, command):
    cause = cause_of(command, SOURCES)
    assert cause.text.startswith("out of memory: ")
    assert cause.out_of_memory
    assert cause.infrastructure


def test_nvcc_reports_a_killed_stage():
    assert explain_text("nvcc error   : 'cicc' died due to signal 9 (Kill signal)\n", 1).out_of_memory
    assert not explain_text("nvcc error   : 'cicc' died due to signal 11 (Invalid memory)\n", 1).infrastructure


def test_process_id_is_left_out(cause_of):
    first, second = (cause_of("sh killed/cc1plus; exit 1", SOURCES) for _ in range(2))
    assert first == second


def test_full_gpu_is_not_the_hosts_memory():
    assert not explain_text("RuntimeError: CUDA error: out of memory\n", 1).out_of_memory


@pytest.mark.parametrize(
    "command",
    [
        "g++ -S a.cc -o /dev/full",
        "cat a.cc > /dev/full",
        'python -c \'open("/dev/full", "wb", 0).write(b"x")\'',
    ],
)
def test_full_disk(cause_of, command):
    cause = cause_of(command, SOURCES)
    assert cause.text.startswith("disk full: ")
    assert cause.infrastructure
    assert not cause.out_of_memory


@pytest.mark.parametrize(
    "log",
    [
        "fatal: unable to access 'https://git.example/a/': Could not resolve host: git.example\n"
        "CMake Error at clone.cmake:39 (message):\n  Failed to clone repository\n",
        'Traceback (most recent call last):\n  File "setup.py", line 3, in <module>\n    fetch()\n'
        "urllib.error.URLError: <urlopen error [Errno 101] Network is unreachable>\n",
        "error: Failed to fetch: https://index.example/a/\n  cause: dns error\n"
        "  cause: failed to lookup address information: Temporary failure in name resolution\n",
    ],
    ids=["git", "python", "uv"],
)
def test_no_network_is_the_users_fault(log):
    cause = explain_text(log, 1)
    assert 'network = "host"' in cause.text
    assert not cause.infrastructure
