import pytest
from support.index_server import IndexServer

from wheelgrid.config.runner import Runner
from wheelgrid.network import Network, proxies_for


@pytest.mark.parametrize(
    ("url", "direct"),
    [
        ("https://winner.example", False),
        ("https://store.inner.example:9000", True),
        ("https://LocalHost/simple/", True),
        ("https://one.example:8443", True),
        ("https://one.example", False),
        ("https://10.2.3.4", True),
        ("https://11.2.3.4", False),
        ("https://[::1]:9000", True),
    ],
)
def test_the_proxy_comes_from_the_given_variables(url, direct):
    exempt = "localhost, *.inner.example,one.example:8443,10.0.0.0/8,::1"
    found = proxies_for(url, {"HTTPS_PROXY": "proxy.example:3128", "no_proxy": exempt})
    assert found == ({} if direct else {"https": "http://proxy.example:3128"})
    assert proxies_for(url, {"all_proxy": "proxy.example:3128", "NO_PROXY": "*"}) == {}


def test_a_host_that_the_runner_file_exempts_is_spared_the_processs_proxy_too(tmp_path, monkeypatch):
    with IndexServer(tmp_path / "index") as index, IndexServer(tmp_path / "proxy") as proxy:
        proxy.status = 502
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert Network.of(Runner(proxy=proxy.url), {}).get(f"{index.url}nothing/") is None
