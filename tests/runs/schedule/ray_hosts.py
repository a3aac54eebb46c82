"""A real Ray cluster on loopback, held by a process of its own that cannot see the driver's folders."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

_HIDE = 'while [ "$1" != -- ]; do mount -t tmpfs hidden "$1" || exit; shift; done; shift; exec "$@"'
_UNSHARE = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]


class Hosts:
    """`folder` needs a short path, for Ray's sockets. Each node has a folder in it: cache/, bin/ and runner.toml."""

    def __init__(self, folder, hidden):
        self.folder = folder
        (folder / "home").mkdir()
        # These keep Ray from looking for any address but loopback.
        (folder / "home" / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "HOME": str(folder / "home"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": str(folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        hide = [*_UNSHARE, "sh", "-c", _HIDE, "sh", *map(str, hidden), "--"]
        # Where namespaces are not allowed, the nodes still have caches of their own.
        self.isolated = subprocess.run(["env", *hide, "true"], capture_output=True).returncode == 0
        with (folder / "cluster.log").open("w") as log:
            self._process = subprocess.Popen(
                [*(hide if self.isolated else []), sys.executable, __file__],
                cwd=folder,
                env={**os.environ, **self.env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def __enter__(self):
        patient = {"health_check_period_ms": 500, "health_check_timeout_ms": 60_000, "memory_monitor_refresh_ms": 0}
        head = {"num_cpus": 0, "_system_config": {**patient, "enable_worker_prestart": False}}
        self.env["RAY_ADDRESS"] = self._order(add="head", env={}, options=head)
        return self

    def __exit__(self, *raised):
        self._process.communicate()

    def add(self, name, env=None, **options):
        home = self.folder / name
        self.install(name, "node-name", f"echo {name}")
        own = {
            "WHEELGRID_CACHE": str(home / "cache"),
            "WHEELGRID_RUNNER": str(home / "runner.toml"),
            "PATH": f"{home / 'bin'}:{os.environ['PATH']}",
        }
        self._order(add=name, env={**own, **(env or {})}, options={"memory": 1 << 30, **options})

    def kill(self, name):
        self._order(kill=name)

    def install(self, name, program, script):
        path = self.folder / name / "bin" / program
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def _order(self, **order):
        print(json.dumps(order), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, (self.folder / "cluster.log").read_text()
        return answer.strip()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster, nodes, base = Cluster(), {}, dict(os.environ)
    small = {"object_store_memory": 80 << 20, "include_dashboard": False, "include_log_monitor": False}
    try:
        for order in map(json.loads, sys.stdin):
            if "add" in order:
                os.environ.clear()
                os.environ.update({**base, **order["env"]})
                nodes[order["add"]] = cluster.add_node(no_monitor=True, **small, **order["options"])
            elif node := nodes.pop(order["kill"], None):
                cluster.remove_node(node, allow_graceful=False)
                cluster.wait_for_nodes(timeout=180)
            print(cluster.address, file=answers, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    serve()
