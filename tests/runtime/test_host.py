"""How many threads the drivers may start: by affinity, by a container's quota, and by the user's wish."""

import os

import pytest

from ckw.runtime.device import environment, host
from tests.runtime.helpers import run_python


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine of 16 CPUs, with a /proc and control groups in a folder."""

    def make(groups="", mounts=(), files=None, allowed=16, **variables):
        (tmp_path / "self").mkdir()
        (tmp_path / "self/cgroup").write_text(groups)
        lines = [f"30 20 0:9 {root} {tmp_path}/{at} rw shared:1 - {system}\n" for root, at, system in mounts]
        (tmp_path / "self/mountinfo").write_text("".join(["20 1 8:1 / / rw - ext4 /dev/sda rw\n", *lines]))
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(host, "PROC", tmp_path)
        monkeypatch.setattr(os, "environ", {"OCL_ICD_VENDORS": "none", **variables})
        monkeypatch.setattr(os, "cpu_count", lambda: 16)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16 - allowed, 16)), raising=False)
        monkeypatch.setattr(environment, "intel_threads", environment.intel_threads.__wrapped__)

    return make


V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,cpu,cpuacct"


def first_version(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


GROUPS = {
    "none": ("", [], {}, 16),
    "no limit": ("0::/\n", [("/", "v2", V2)], {"v2/cpu.max": "max 100000"}, 16),
    "a container": ("0::/\n", [("/", "v2", V2)], {"v2/cpu.max": "400000 100000"}, 4),
    "a part of a CPU": ("0::/\n", [("/", "v2", V2)], {"v2/cpu.max": "20000 100000"}, 1),
    "two and a half": ("0::/\n", [("/", "v2", V2)], {"v2/cpu.max": "125000 50000"}, 2),
    "more than there are": ("0::/\n", [("/", "v2", V2)], {"v2/cpu.max": "6400000 100000"}, 16),
    "a parent's": (
        "0::/a/b:c/d\n",
        [("/", "v2", V2)],
        {"v2/a/cpu.max": "3 1", "v2/a/b:c/cpu.max": "max 1", "v2/a/b:c/d/cpu.max": "8 1", "v2/e/cpu.max": "1 1"},
        3,
    ),
    "a blank in the mount": ("0::/\n", [("/", r"v\0402", V2)], {"v 2/cpu.max": "5 1"}, 5),
    "moved out of sight": ("0::/../other\n", [("/", "v2", V2)], {"v2/cpu.max": "2 1"}, 16),
    "version 1, no limit": ("3:cpu,cpuacct:/\n", [("/", "v1", V1)], first_version("v1", -1), 16),
    "version 1, mounted at its group": (
        "4:cpuset:/x\n3:cpu,cpuacct:/docker/1/job\n0::/\n",
        [("/docker/1", "v1", V1), ("/", "set", "cgroup cgroup rw,cpuset"), ("/", "v2", V2)],
        first_version("v1", 600000) | first_version("v1/job", 200000) | first_version("set", 100000),
        2,
    ),
    "nonsense": ("0::/\n", [("/", "v2", V2)], {"v2/cpu.max": "1 0"}, 16),
}


@pytest.mark.parametrize("name", GROUPS)
def test_quotas(machine, name):
    *described, expected = GROUPS[name]
    machine(*described)
    assert host.usable_cpus() == expected


def settings():
    with environment.loading_drivers(), environment.starting_intel():
        names = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "CL_CONFIG_CPU_TBB_NUM_WORKERS", "POCL_AFFINITY")
        return [os.environ.get(name) for name in names]


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("none", {}, [None, None, None, "1"]),
        ("none", {"allowed": 6}, ["6", "6", "6", None]),
        ("a container", {}, ["4", "4", "4", None]),
        ("a container", {"allowed": 3}, ["3", "3", "3", None]),
        ("a container", {"CKW_THREADS": "2"}, ["2", "2", "2", None]),
        ("a container", {"CKW_THREADS": "8"}, ["4", "4", "4", None]),
        ("a container", {"POCL_MAX_PTHREAD_COUNT": "8"}, ["8", None, "4", None]),
        ("a container", {"SYCL_CPU_NUM_CUS": "8"}, ["4", "4", None, None]),
    ],
)
def test_what_the_drivers_are_told_and_only_while_they_start(machine, name, given, expected):
    machine(*GROUPS[name][:3], **given)
    before = dict(os.environ)
    assert settings() == expected
    assert os.environ == before


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_a_process_that_is_bound_to_one_cpu_has_one_compute_unit_on_every_driver(tmp_path):
    code = """
        import os
        os.sched_setaffinity(0, allowed := {max(os.sched_getaffinity(0))})
        from ckw.runtime.device import devices
        import ckw
        ckw.context()
        print(all(devices.compute_units(each) == 1 for each in devices.all_devices() if devices.is_cpu(each)))
        print(all(os.sched_getaffinity(int(thread)) == allowed for thread in os.listdir("/proc/self/task")))
    """
    assert run_python(tmp_path, code, CKW_THREADS=None).split() == ["True", "True"]
