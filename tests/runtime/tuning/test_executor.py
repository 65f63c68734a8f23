"""Tuning through executors, on a Dask cluster of this machine's own, on loopback."""

import concurrent.futures
import os
import threading

import pytest
from distributed import Client, Nanny, Scheduler, SpecCluster

import ckw
from ckw.runtime.device import devices
from ckw.runtime.tuning import remote
from ckw.runtime.tuning.turns import turn
from tests.runtime.tuning.kernels import arguments, faulty, statuses

pytestmark = pytest.mark.slow
LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
# Variables that make PoCL's device another one. Other drivers ignore them.
OTHER_DEVICE = {"POCL_MAX_PTHREAD_COUNT": str(os.cpu_count() + 1), "POCL_CPU_MAX_CU_COUNT": str(os.cpu_count() + 1)}


@pytest.fixture(scope="module")
def client():
    def worker(name, env):
        return {"cls": Nanny, "options": {"name": name, "nthreads": 1, "env": env, **LOOPBACK}}

    workers = {name: worker(name, env) for name, env in [("first", {}), ("second", {}), ("other", OTHER_DEVICE)]}
    with SpecCluster(workers, {"cls": Scheduler, "options": LOOPBACK}, silence_logs=50) as cluster:
        with Client(cluster, set_as_default=False) as made:
            yield made


@pytest.mark.thorough
def test_a_cluster_survives_a_crashing_candidate_and_a_lost_worker(client, tmp_path):
    flag = str(tmp_path / "lost")

    def lose_the_worker_once(function, *args):
        if not os.path.exists(flag):
            open(flag, "w").close()
            threading.Timer(0.1, os._exit, [1]).start()
        return function(*args)

    class Lossy(concurrent.futures.Executor):
        inner = client.get_executor(pure=False, workers=["first", "second"])

        def submit(self, function, *args):
            return self.inner.submit(lose_the_worker_once, function, *args)

    report = faulty("slow", "crashes", "skips", "fast").tune(*arguments(), executor=Lossy())
    assert statuses(report) == {"slow": "ok", "crashes": "crash", "skips": "wrong", "fast": "ok"}
    assert (report.best["WAY"], os.path.exists(flag)) == ("fast", True)


@pytest.mark.thorough
def test_workers_with_another_device_are_refused(client, monkeypatch):
    if not devices.is_pocl_on_cpu(ckw.context().device):
        pytest.skip("only PoCL can pose as another device")

    class OtherFirst(concurrent.futures.Executor):
        names = iter(["other"])

        def submit(self, *task):
            return client.get_executor(pure=False, workers=[next(self.names, "first")]).submit(*task)

    report = faulty("fast").tune(*arguments(), executor=OtherFirst())
    assert report.best.status == "ok"
    assert "refused a worker that has another device" in report.notes[0]
    monkeypatch.setattr(remote, "_MAX_REFUSALS", 1)
    with pytest.raises(ckw.DeviceError, match="no worker has the device"):
        faulty("fast").tune(*arguments(), executor=client.get_executor(pure=False, workers=["other"]))


def test_workers_on_one_device_time_one_at_a_time(client, tmp_path):
    log = str(tmp_path / "log")

    def take_turns(name):
        import time

        for _ in range(10):
            with turn(log, alone=True):
                for step in ("in", "out"):
                    with open(log, "a") as file:
                        file.write(f"{step} ")
                    time.sleep(0.01)

    client.gather([client.submit(take_turns, name, workers=[name]) for name in ("first", "second")])
    assert (tmp_path / "log").read_text().split() == ["in", "out"] * 20


@pytest.mark.thorough
def test_a_task_that_keeps_failing_ends_the_search():
    class Broken(concurrent.futures.Executor):
        def submit(self, *task):
            future = concurrent.futures.Future()
            future.set_exception(ConnectionError("gone"))
            return future

    with pytest.raises(ckw.DeviceError, match="failed 3 times.*gone"):
        faulty("fast").tune(*arguments(), executor=Broken())
