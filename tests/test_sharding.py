import concurrent.futures
import socket

import pytest
import zoo

SCRIPTS = zoo.ROOT / "tests/processes"


@pytest.mark.parametrize("chosen", ["automatic", "not automatic"])
def test_on_four_devices(chosen):
    checks = sorted(zoo.ROOT.glob("tests/four_devices/check_*.py"))
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    assert " passed" in zoo.python("-m", "pytest", "-q", *checks, "-k", chosen, **devices)


def test_two_processes_share_a_tree(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def run(rank):
        return zoo.python(SCRIPTS / "two_hosts.py", port, rank, tmp_path, no_proxy="127.0.0.1")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert [output.split()[-1] for output in pool.map(run, range(2))] == ["ok", "ok"]
