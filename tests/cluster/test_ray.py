import ipaddress
import os
from pathlib import Path

import psutil
import pytest

import rlkit
from rlkit.cluster.process import usable_cores
from tests.cluster.conftest import started
from tests.support import build

pytestmark = pytest.mark.cluster


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_every_process_listens_and_talks_on_loopback_only(two_ranks):
    children = psutil.Process().children(recursive=True)
    sockets = [(child.name(), connection) for child in children for connection in child.net_connections("inet")]
    assert len(sockets) > 10
    assert [(name, c) for name, c in sockets if not all(is_loopback(a) for a in (c.laddr, c.raddr) if a)] == []


def test_there_is_no_dashboard_and_the_daemons_have_no_reason_to_ask_cloud_metadata(two_ranks):
    import ray

    assert not ray._private.worker.global_worker.node.webui_url
    daemons = [child for child in psutil.Process().children() if "ray" in " ".join(child.cmdline())]
    assert daemons
    for daemon in daemons:
        environment = daemon.environ()
        assert Path(environment["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
        assert environment["HOME"] != os.environ["HOME"] and environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert ray.get(two_ranks.learners[0].__ray_call__.remote(lambda _: Path.home())) == Path.home()


def test_the_maths_verifier_works_inside_an_actor(two_ranks):
    import ray

    build.wait(two_ranks.pool.ready())  # an earlier test may have ended it

    def verdicts(_):
        return [rlkit.verify_math(r"\boxed{\frac{8}{2}}", gold) for gold in "45"]

    assert (
        ray.get(
            [actor.__ray_call__.remote(verdicts) for actor in (two_ranks.learners[0], two_ranks.pool.engines[0].actor)]
        )
        == [[True, False]] * 2
    )


def test_asking_for_too_much_fails_at_once_with_both_numbers(job, private_ray, llama, monkeypatch):
    with pytest.raises(rlkit.ConfigError, match=f"need 4096 CPU cores, and this machine has {usable_cores()}"):
        rlkit.train([*job, "cluster=ray_cpu", "cluster.learners=4096"])
    monkeypatch.setattr("rlkit.cluster.ray.placement_group.WAIT_SECONDS", 0.5)
    with pytest.raises(rlkit.ConfigError, match=r"needs 4096 CPU cores and 0 GPUs.*Ray has [\d.]+ and 0 free"):
        started(llama, 4096, cores=1).__enter__()
