"""The cluster examples, on a real Slurm and under Snakemake, against the plain pipe."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cluster import cluster, obstacle, wait_for
from tests.scenes import ROOT, environment, write_study
from tests.warm import serving

TRAINING = "--epochs", "3", "--set", "width=8"
ONE_THREAD = {"HSITOOL_THREADS": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
REAL = Path(sys.executable).with_name("hsitool")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def put_first(folder, script, monkeypatch):
    """Make a shell script the `hsitool` on the PATH."""
    Path(folder).mkdir()
    Path(folder, "hsitool").write_text(f"#!/bin/sh\n{script}\n")
    Path(folder, "hsitool").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path(folder).absolute()), prepend=os.pathsep)


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """One thread everywhere, and the quick `hsitool` of tests/warm.py, which gets no signals."""
    folder = tmp_path_factory.mktemp("warm")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (ONE_THREAD | {"PATH": f"{folder}{os.pathsep}{environment()['PATH']}"}).items():
            patch.setenv(name, value)
        with serving(folder):
            yield folder / "hsitool"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("a study"), subjects=3, each=2)


@pytest.fixture(scope="module")
def meanwhile(warm, study, tmp_path_factory):
    """The plain pipe's and Snakemake's runs of the study, as futures: they use the time that Slurm's queue wastes."""
    pipe = 'hsitool import "$0" | hsitool correct | hsitool denoise | hsitool patchify --size 7 | hsitool train "$@"'
    pipe += " | tee models.txt | hsitool predict | hsitool evaluate --json > scores.json"
    variables = dict(os.environ)

    def work(folder, command, models):
        run(*command, cwd=folder, env=variables)
        return SimpleNamespace(folder=folder, results=results(folder / "scores.json", folder / models))

    with ThreadPoolExecutor(1) as pool:
        yield {
            name: pool.submit(work, tmp_path_factory.mktemp(name), command, models)
            for name, command, models in (
                ("plain", ("bash", "-o", "pipefail", "-c", pipe, study, *TRAINING), "models.txt"),
                ("snakemake", snakemake(study), "work/models.txt"),
            )
        }


def snakemake(study):
    settings = f"study={study}", f"train={' '.join(TRAINING)}"
    return (
        "snakemake",
        "--snakefile",
        ROOT / "examples/Snakefile",
        "--cores=2",
        "--max-threads=1",
        "--config",
        *settings,
    )


def results(scores, models):
    weights = Path(Path(models).read_text().strip(), "weights.safetensors")
    return json.loads(Path(scores).read_text()), weights.read_bytes()


@pytest.fixture
def slurm(monkeypatch):
    if reason := obstacle():
        pytest.skip(f"Slurm cannot be started: {reason}")
    with cluster() as variables:
        for name in os.environ.keys() - variables.keys():
            monkeypatch.delenv(name)
        monkeypatch.setenv("SLURM_CONF", variables["SLURM_CONF"])
        yield


def submit(*arguments, **variables):
    return Path(run(ROOT / "examples/slurm/submit.sh", *arguments, env=os.environ | variables))


def jobs(field, *options):
    return run("squeue", "--noheader", "--array", "--states=all", f"--Format={field}:100", *options).split()


def training(field):
    return jobs(field, "--name=train", "--sort=i")[-1]


def logs(folder, name=""):
    return "".join(path.read_text() for path in sorted(folder.glob(f"{name}*.log")))


def wait_for_the_end():
    wait_for(lambda: not run("squeue", "--noheader"), "the jobs to end")


def hurry_requeued_training(restarts):
    """Slurm holds a requeued job for two minutes."""
    wait_for(lambda: training("State") not in ("RUNNING", "COMPLETING"), "the training to stop")
    assert (training("State"), training("RestartCnt")) == ("PENDING", str(restarts))
    run("scontrol", "update", f"job={training('JobID')}", "StartTime=now+1")  # its credential is revoked until then


def test_the_chain_resumes_when_requeued_and_matches_the_plain_pipe(slurm, warm, study, meanwhile, monkeypatch):
    script = f'case $1$SLURM_RESTART_COUNT in train | train1) exec "{REAL}" "$@" ;; *) exec "{warm}" "$@" ;; esac'
    put_first("bin", script, monkeypatch)  # the two trainings that get signals are cold
    Path("our lab").mkdir()
    monkeypatch.chdir("our lab")
    folder = submit(study, *TRAINING, PARTS="7", HSITOOL_SAVE_EVERY="0")  # one more than there are cubes

    def saved():
        assert "FAILED" not in jobs("State"), logs(folder)
        return {path.stat().st_mtime_ns for path in Path("work").glob(".*.train.*/saved-*/checkpoint")}

    # The first does what Slurm does near the time limit, for which it looks only twice a minute.
    for restarts, stop in enumerate([("scancel", "--signal=USR1"), ("scontrol", "requeue")], 1):
        before = saved()
        wait_for(lambda before=before: saved() - before, "the training to advance")
        run(*stop, training("JobID"))
        hurry_requeued_training(restarts)
    wait_for_the_end()

    assert jobs("State") == ["COMPLETED"] * 16, logs(folder)
    log = logs(folder, "train")
    assert re.findall(r"SIGUSR1|SIGTERM|resuming", log) == ["SIGUSR1", "resuming", "SIGTERM", "resuming"]
    plain = meanwhile["plain"].result().results
    assert results(folder / "scores.json", folder / "models.txt") == plain
    assert (folder / "report.html").exists()
    for name, step, count in (("preprocess", "denoise", 6), ("predict", "predict", 2)):
        assert len(re.findall(rf"^/.*\.{step}\.\w+\.zarr$", logs(folder, name), re.M)) == count
        assert "up to date" not in logs(folder, name)

    def stores():
        return {path: path.stat().st_mtime_ns for path in Path("work").iterdir()}

    before = stores()
    again = submit(study, *TRAINING, PARTS="1", PATH=f"{warm.parent}{os.pathsep}{os.environ['PATH']}")
    wait_for_the_end()
    assert results(again / "scores.json", again / "models.txt") == plain
    assert stores() == before


def test_a_bad_cube_ends_the_chain(slurm, warm):
    write_study(".")
    Path("scan2.raw").write_bytes(b"cut short")
    folder = submit("study.csv", PARTS="2")
    wait_for_the_end()
    assert sorted(jobs("State", "--name=preprocess")) == ["COMPLETED", "FAILED"]
    assert set(jobs("State", "--name=train,predict,score")) == {"CANCELLED"}
    assert "scan2" in logs(folder) and not (folder / "scores.json").exists()


def test_training_gets_its_gpus_and_survives_pre_emption_but_not_cancelling(slurm, study, monkeypatch):
    """Of the job files alone, so the command only waits."""
    script = '[ "$1" != train ] || { echo "waiting with $SLURM_GPUS_ON_NODE GPUs" >&2; sleep 300; }'
    put_first("bin", script, monkeypatch)
    folder = submit(study, PARTS="1", GPUS="2")
    wait_for(lambda: logs(folder).count("waiting with 2 GPUs") == 2, "a task for each GPU")
    run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    hurry_requeued_training(1)
    wait_for(lambda: logs(folder).count("waiting with 2 GPUs") == 4, "the second start")
    run("scancel", training("JobID"))
    wait_for_the_end()
    assert set(jobs("State", "--name=train,predict,score")) == {"CANCELLED"}


def test_srun_trains_one_model_on_two_nodes(slurm, warm, study):
    command = REAL, "train", run(warm, "patchify", study), "--epochs", "1", "--set", "width=8", "--out-dir", "models"
    result = subprocess.run(["srun", "--nodes=2", "--ntasks=2", "--label", *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (model,) = Path("models").iterdir()
    assert result.stdout == f"0: {model.absolute()}\n"
    assert "2 processes" in result.stderr
    assert all(line.startswith("0: hsitool train: ") for line in result.stderr.splitlines()), result.stderr


COUNT_THREADS = """
import atexit
from hsitool.cli import main

@atexit.register
def report():
    import cv2, threadpoolctl
    from hsitool.allocation import cores

    print(*{cores(), cv2.getNumThreads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())})

main()
"""


def test_threads_follow_cpus_per_task(slurm, study):
    """This Slurm binds no task to a core, so the affinity tells nothing."""
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}
    for cpus in range(1, min(2, len(os.sched_getaffinity(0))) + 1):
        command = sys.executable, "-c", COUNT_THREADS, "denoise", study.with_name("scan0.hdr")
        assert run("srun", f"--cpus-per-task={cpus}", *command, env=variables).splitlines()[-1] == str(cpus)


def test_snakemake_matches_the_plain_pipe_and_notices_a_new_scan(study, meanwhile):
    if not shutil.which("snakemake"):
        pytest.skip("there is no snakemake")
    done = meanwhile["snakemake"].result()
    assert done.results == meanwhile["plain"].result().results
    assert [len(path.read_text().splitlines()) for path in done.folder.glob("work/cubes/*")] == [1] * 6

    data = study.with_name("scan2.raw")  # which the table names only by its header
    times = data.stat().st_atime_ns, data.stat().st_mtime_ns
    data.write_bytes((original := data.read_bytes())[::-1])
    try:
        plan = run(*snakemake(study), "--dry-run", cwd=done.folder)
        assert re.findall(r"output: (work/cubes/.*)", plan) == ["work/cubes/3.txt"]
    finally:
        data.write_bytes(original)
        os.utime(data, ns=times)
