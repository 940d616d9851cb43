"""cluster="ray", on a real Ray with two workers."""

import contextlib
import ipaddress
import json
import re
import sys
import threading

import numpy as np
import psutil
import pytest

import samemodel
import synthetic
from local_ray import local_ray, processes
from repository import File

SHAPES = synthetic.layers(4, 256) | {"embedding": (6000, 1000)}


@pytest.fixture(scope="module")
def ray():
    with local_ray(workers=2) as ray:
        yield ray


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A source, its export, and an export with one value changed."""
    folder = tmp_path_factory.mktemp("models")
    source, export = synthetic.write_bin(folder / "a.bin", SHAPES), synthetic.write_safetensors(folder / "b", SHAPES)
    faulty = bytearray(export.read_bytes())
    faulty[-5_000_001] ^= 0x10
    (folder / "faulty").write_bytes(faulty)
    return source, export, folder / "faulty"


def fields(report):
    return json.loads(report.to_json()) | {"command": None}


def connections():
    for process in processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            yield from ((process, connection) for connection in process.net_connections())


def test_the_report_is_that_of_one_process(ray, models):
    source, export, faulty = models
    assert samemodel.compare(source, export, cluster="ray", require="identical")
    report = samemodel.compare(source, faulty, cluster="ray", cluster_parts=3)
    assert report.counts.different == 1
    assert fields(report) == fields(samemodel.compare(source, faulty))


def test_options_and_relative_paths(ray, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "export").symlink_to(models[2])
    (tmp_path / "rules.toml").write_text('version = 1\nignore = ["embedding"]')
    options = {"rules": "rules.toml", "ignore": "nothing", "strict": True, "html": "page.html", "write_rules": "out"}
    report = samemodel.compare(models[0], "export", cluster="ray", **options)
    assert (report.verdict, report.passed, report.counts.ignored) == ("identical", False, 1)
    assert (tmp_path / "page.html").exists()
    assert "embedding" in (tmp_path / "out").read_text()


class Killer(list):
    """As a server's log of requests: kills the first worker that asks for weights, before it gets its answer."""

    def __init__(self):
        self.lock, self.victim, self.title, self.lost_range = threading.Lock(), None, None, None

    def append(self, request):
        first, last = map(int, re.findall(r"\d+", request.headers["range"]))
        with self.lock:
            super().append(request)
            if self.victim is None and first > 8 << 20 and last - first > 1 << 20:
                (self.victim,) = {process for process, it in connections() if it.laddr.port == request.connection}
                self.title, self.lost_range = self.victim.cmdline()[0], request.headers["range"]
                self.victim.kill()


def test_a_worker_that_is_killed_midway(ray, models, hub):
    address = hub.publish("faulty", File("faulty", models[2]))
    killer = hub.requests = Killer()
    report = samemodel.compare(models[0], address, cluster="ray", cluster_parts=2)

    # Ray names a worker after the task that it is running, and what that task had asked for was asked for again.
    assert killer.title.startswith("ray::_run_part")
    assert not killer.victim.is_running() or killer.victim.status() == psutil.STATUS_ZOMBIE
    assert [request.headers["range"] for request in killer].count(killer.lost_range) >= 2
    assert report.counts.different == 1
    assert fields(report) == fields(samemodel.compare(models[0], address))


@pytest.mark.parametrize(("times", "verdict"), [(1, "identical"), (float("inf"), "error")])
def test_a_part_that_meets_a_network_fault_is_run_again(ray, models, hub, times, verdict):
    address = hub.publish("export", File("export", models[1]))
    hub.fail("wrong-range", times=times, after=1)
    try:
        report = samemodel.compare(models[0], address, cluster="ray", cluster_parts=1)
    except samemodel.Error as error:
        report = error.report
        assert "Part 1/1 failed" in str(error)
    assert report.verdict == verdict
    tries = [request.headers["range"] for request in hub.requests].count("bytes=0-0")
    assert tries == (2 if times == 1 else 4)


def test_a_path_that_does_not_exist(ray, models):
    with pytest.raises(samemodel.Error, match="absent does not exist"):
        samemodel.compare(models[0], "absent", cluster="ray", cluster_parts=2)


def test_ray_listens_on_loopback_alone(ray):
    hosts = {it.laddr.ip.removeprefix("::ffff:") for _, it in connections() if it.status == psutil.CONN_LISTEN}
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts


def test_ray_is_never_started_unasked(ray, models, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(RuntimeError, match=r"Call ray\.init"):
        samemodel.compare(*models[:2], cluster="ray")


def test_without_the_extra(models, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=re.escape("samemodel[ray]")):
        samemodel.compare(*models[:2], cluster="ray")


def test_wrong_calls(models):
    with pytest.raises(TypeError, match="not a live dict"):
        samemodel.compare({"weight": np.zeros(3)}, models[1], cluster="ray")
    with pytest.raises(ValueError, match="slurm"):
        samemodel.compare(*models[:2], cluster="slurm")
    with pytest.raises(ValueError, match="at least 1"):
        samemodel.compare(*models[:2], cluster="ray", cluster_parts=0)
    with pytest.raises(ValueError, match="cluster=None"):
        samemodel.compare(*models[:2], cluster_parts=2)


def test_parts_for_another_scheduler(models, tmp_path):
    source, _, faulty = models
    for number in 1, 2:
        (tmp_path / str(number)).write_text(samemodel.compare(source, faulty, part=f"{number}/2").to_json())
    assert fields(samemodel.merge(*tmp_path.iterdir())) == fields(samemodel.compare(source, faulty))
