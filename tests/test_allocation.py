"""Parts, processes, threads and ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hsitool
from hsitool import allocation
from hsitool.allocation import Part, Rank
from hsitool.errors import UsageError
from tests.scenes import array, attributes, environment, scene, shell, write_envi, write_study


@pytest.fixture
def variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "HSITOOL_THREADS")):
            monkeypatch.delenv(name)
    return lambda prefix="", **values: [monkeypatch.setenv(prefix + name, str(value)) for name, value in values.items()]


def names(result):
    return [Path(line).name.partition(".")[0] for line in result.stdout.splitlines()]


def test_parts_cover_a_study_once_however_many_stages_are_given_them():
    write_study(".", subjects=3)
    pipe = "hsitool import study.csv --part {0} | hsitool correct | hsitool denoise --part {0}"
    parts = [shell(pipe.format(part)) for part in ("1/2", "2/2", "4/4")]
    assert [(part.returncode, names(part)) for part in parts] == [(0, ["scan0", "scan2"]), (0, ["scan1"]), (0, [])]
    whole = shell("hsitool import study.csv | hsitool correct | hsitool denoise")
    assert whole.stderr.count("up to date") == 9 and len(list(Path().glob("*.denoise.*"))) == 3
    backwards = "".join(reversed(whole.stdout.splitlines(keepends=True)))
    assert names(shell("hsitool show --part 1/3", stdin=backwards)) == ["scan0"]
    assert "stdin is empty" in shell("hsitool denoise --part 1/2").stderr


def test_a_part_is_not_taken_for_the_study_nor_given_the_name_of_another():
    write_study(".", subjects=2)
    refused = shell("hsitool import scan?.hdr --part 1/2 | hsitool denoise | hsitool patchify")
    assert refused.returncode == 1 and "one --part" in refused.stderr
    loop = "for n in 1 2; do hsitool import scan?.hdr --part $n/2; done | hsitool denoise | hsitool patchify"
    assert len(attributes(shell(loop).stdout.strip())["cubes"]) == 2
    assert shell("hsitool denoise study.csv --part 1/2 -o same.zarr").returncode == 2


@pytest.mark.parametrize(
    ("task", "expected"), [((0, 0, 9, 1, 10), (1, 10)), ((7, 3, 11, 4, 3), (2, 3)), ((5, 5, 5, 1, 1), (1, 1))]
)
def test_any_range_of_a_job_array_is_the_whole_study(variables, task, expected):
    variables("SLURM_ARRAY_TASK_", **dict(zip(("ID", "MIN", "MAX", "STEP", "COUNT"), task, strict=True)))
    assert Part.parse("slurm") == expected


def test_bad_parts_are_refused(variables):
    for text in ("0/4", "5/4", "2", "1/0", "", "slurm"):
        with pytest.raises(UsageError, match="--part"):
            Part.parse(text)
    variables("SLURM_ARRAY_TASK_", ID=1, MIN=1, MAX=7, STEP=1, COUNT=3)
    with pytest.raises(UsageError, match="list"):
        Part.parse("slurm")


def test_folds_and_repeats_are_shared_out():
    patches = hsitool.patchify(write_study(".", subjects=3), size=1, folds="loo")
    options = {"model": "svm", "epoch_size": 50, "repeats": 2}
    parts = [hsitool.train_all(patches, part=f"{number}/4", **options) for number in (1, 2, 3)]
    last = shell(f"hsitool train {patches} --model svm --epoch-size 50 --repeats 2 --part 4/4").stdout.splitlines()
    assert [len(part) for part in parts] == [2, 2, 1]
    assert sorted(hsitool.train_all(patches, **options)) == sorted([*sum(parts, []), *map(Path, last)])  # noqa: RUF017
    with pytest.raises(UsageError, match="--name"):
        hsitool.train_all(patches, part="1/2", name="liver")


def test_jobs_give_the_same_outputs_in_the_same_order_and_outlast_a_bad_cube():
    write_study(".")
    os.truncate("scan1.raw", 100)
    one, two = (
        shell(f"hsitool correct study.csv --out-dir {n} -j {n} | hsitool denoise -j {n} --out-dir {n}") for n in "12"
    )
    assert two.returncode == 1 and "study.csv line 3" in two.stderr and two.stdout.count("!") == 1
    paths = [[line for line in result.stdout.splitlines() if not line.startswith("!")] for result in (one, two)]
    assert len(paths[0]) == 3
    for alone, shared in zip(*paths, strict=True):
        assert Path(alone).name == Path(shared).name and (array(alone) == array(shared)).all()


def test_models_are_trained_and_run_in_processes(trained):
    pipe = f"hsitool train {trained['patches']} --model svm --epoch-size 50 --repeats 2 -j 2 | hsitool predict -j 2"
    predictions = shell(pipe).stdout.splitlines()
    assert len(predictions) == 4 and {attributes(path)["run"]["architecture"] for path in predictions} == {"svm"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1])
def test_workers_end_with_their_parent(number):
    for name in "abc":
        write_envi(f"{name}.hdr", scene(shape=(300, 300), bands=12)[0])
    command = ["hsitool", "denoise", "a.hdr", "b.hdr", "c.hdr", "--size", "9", "--jobs", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), process_group=0, **pipes) as process:
        while len(list(Path().glob(".*.partial-*/0"))) < 2 and process.poll() is None:
            time.sleep(0.005)
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        stderr = process.communicate(timeout=60)[1]  # the workers hold these pipes too
    assert b"Traceback" not in stderr and not list(Path().glob("*.zarr*"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, 64),
        ({"SLURM_CPUS_PER_TASK": 4, "SLURM_CPUS_ON_NODE": 16}, 4),
        ({"SLURM_CPUS_PER_TASK": 100}, 64),
        ({"SLURM_CPUS_ON_NODE": 6, "SLURM_STEP_TASKS_PER_NODE": "3(x2),1"}, 2),
        ({"SLURM_CPUS_PER_TASK": 16, "LOCAL_WORLD_SIZE": 4}, 4),
        ({"SLURM_CPUS_PER_TASK": 4, "HSITOOL_THREADS": 7}, 7),
    ],
)
def test_cores_follow_the_allocation(variables, monkeypatch, given, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    monkeypatch.setattr(allocation, "quota", lambda: None)
    variables(**given)
    assert allocation.cores() == expected


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("3:cpu,cpuacct:/docker/x", {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 1),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_cgroups_quota_is_found(tmp_path, groups, limits, expected):
    for name, text in ({"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{n}": t for n, t in limits.items()}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert allocation.quota(tmp_path) == expected


def test_every_library_keeps_to_the_allocation():
    code = "from hsitool.allocation import *; limit_libraries(); import cv2, torch, threadpoolctl as t; "
    code += "print({torch.get_num_threads(), cv2.getNumThreads(), *(p['num_threads'] for p in t.threadpool_info())})"
    assert shell(f'OMP_NUM_THREADS=64 SLURM_CPUS_PER_TASK=1 {sys.executable} -c "{code}"').stdout == "{1}\n"


def test_only_the_tasks_of_an_srun_step_are_a_team(variables):
    variables("SLURM_", NTASKS=4, PROCID=0, JOB_ID=7)
    assert Rank.find().processes == 1
    variables("SLURM_", STEP_NUM_TASKS=4, STEP_NUM_NODES=3, STEP_NODELIST="gpu-[08-09,12],big1", PROCID=3)
    assert Rank.find()[:2] == (3, 4) and Rank.find().address.startswith("tcp://gpu-08:")
    variables(WORLD_SIZE=1, RANK=1)
    assert Rank.find()[:2] == (0, 1)
