"""A real Slurm of two nodes on this host, which shares nothing with any other: its files lie in a temporary folder.

Usage: python -m tests.cluster [COMMAND...], which runs the command (a shell by default) with that Slurm, and stops it.
"""

import getpass
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

DAEMONS = "munged", "slurmctld", "slurmd"
NODES = "127.0.0.1", "127.0.0.2"  # as names, since programs look up a node's name
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
KillWait=10

# The nodes claim CPUs and GPUs that the host need not have.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={nodes[0]} NodeHostname={host} NodeAddr={address} Port={ports[1]} CPUs=8 RealMemory=64000 Gres=gpu:2
NodeName={nodes[1]} NodeHostname={host} NodeAddr={address} Port={ports[2]} CPUs=8 RealMemory=64000 Gres=gpu:2

PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=normal Nodes=ALL Default=YES GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
GPUS = "Name=gpu File=/dev/null Flags=no_gpu_env\nName=gpu File=/dev/zero Flags=no_gpu_env\n"


def _find(program):
    return shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")


def obstacle():
    """Why no Slurm can be started here, if none can."""
    if missing := [name for name in (*DAEMONS, "sbatch") if not _find(name)]:
        return f"there is no {missing[0]}; install slurmctld, slurmd, slurm-client and munge"
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        return "Slurm listens on the address of the host's name, and that is not a loopback address"
    return None


def wait_for(condition, what, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.1)
    return result


@contextmanager
def cluster():
    """Gives the environment in which `sbatch` and the rest use this Slurm, and no other."""
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")  # a socket's path must be short
        folder = Path(stack.enter_context(temporary))
        foreign = "SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_"
        environment = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        environment["SLURM_CONF"] = str(_configure(folder))
        log = stack.enter_context((folder / "log").open("a"))
        daemons = []

        def start(program, *arguments):
            """In a session of its own, so that Ctrl-C leaves it there to stop the jobs."""
            options = {"stdout": log, "stderr": log, "cwd": folder, "env": environment, "start_new_session": True}
            daemons.append(stack.enter_context(subprocess.Popen([_find(program), *arguments], **options)))
            stack.callback(daemons[-1].kill)

        def ask(*command):
            if any(daemon.poll() is not None for daemon in daemons):
                raise RuntimeError(f"a daemon has stopped:\n{(folder / 'log').read_text()}")
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.split()

        munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", "--origin=127.0.0.1", *munge)
        wait_for(lambda: ask("munge", "--no-input", f"--socket={folder}/munge.socket"), "munged")
        start("slurmctld", "-D")
        wait_for(lambda: "UP" in ask("scontrol", "ping"), "slurmctld")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: set(ask("sinfo", "--noheader", "--format=%T")) == {"idle"}, "the nodes")
        try:
            yield environment
        finally:  # jobs would outlive the daemons
            wait_for(lambda: not ask("sh", "-c", "scancel --me; squeue --noheader"), "the jobs to stop")


def _configure(folder):
    host = socket.gethostname()
    address = socket.gethostbyname(host)
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server((address, 0))).getsockname()[1] for _ in range(3)]
    folder.chmod(0o755)  # munged insists
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "gres.conf").write_text(GPUS)
    values = {"host": host.split(".")[0], "address": address, "ports": ports, "nodes": NODES, "folder": folder}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(user=getpass.getuser(), **values))
    return folder / "slurm.conf"


if __name__ == "__main__":
    if reason := obstacle():
        sys.exit(f"Slurm cannot be started: {reason}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with cluster() as environment:
        sys.exit(subprocess.run(sys.argv[1:] or ["bash"], env=environment).returncode)
