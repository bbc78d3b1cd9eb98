"""A real Slurm of two nodes, on loopback, with its own key, ports and configuration."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.sweep.rig import wait_for

NODES = ("127.0.0.1", "127.0.0.2")  # named by address, so that ranks find the first one
CLIENTS = ("sbatch", "squeue", "scancel", "scontrol", "sinfo")
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.sock,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/node-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=127.0.0.1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 RealMemory=8000 Gres=gpu:2
NodeName=127.0.0.2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 RealMemory=8000 Gres=gpu:2
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()


@contextmanager
def private_slurm():
    """Yields whether the cluster has a network of its own, in which even a launcher's port reaches nobody."""
    missing = [name for name in ("slurmctld", "slurmd", "munged", "mungekey", *CLIENTS) if not shutil.which(name)]
    if missing or os.geteuid() != 0:
        pytest.fail("These tests need root, and: apt-get install slurmctld slurmd slurm-client munge", pytrace=False)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True)))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        _configure(home)
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))

        def start(name, *command):
            log = stack.enter_context((home / f"{name}.log").open("w"))
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            return daemon

        enter = _own_network(home, start)
        for name in CLIENTS if enter else ():
            (home / "bin" / name).write_text(f'#!/bin/sh\nexec {" ".join(enter)} {shutil.which(name)} "$@"\n')
            (home / "bin" / name).chmod(0o755)
        patch.setenv("PATH", str(home / "bin"), prepend=os.pathsep)

        slurm("mungekey", "-c", "-k", str(home / "munge.key"))
        files = {"key-file": "munge.key", "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        start("munged", "munged", "-F", *(f"--{option}={home / name}" for option, name in files.items()))
        wait_for((home / "munge.sock").exists)
        start("controller", *enter, "slurmctld", "-D", "-c")
        for node in NODES:
            start(node, *enter, "slurmd", "-D", "-N", node)
        wait_for(lambda: slurm("sinfo", "--noheader", "--format=%D %t") == "2 idle", pause=0.5)
        try:
            yield bool(enter)
        finally:
            with suppress(subprocess.SubprocessError, AssertionError):
                slurm("scancel", "--partition=debug")
                wait_for(lambda: not slurm("squeue", "--noheader"), seconds=45, pause=0.5)


def _configure(home):
    home.chmod(0o755)
    for name in ("bin", "state", *(f"spool-{node}" for node in NODES)):
        (home / name).mkdir()
    with ExitStack() as sockets:
        ports = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    (home / "slurm.conf").write_text(CONFIG.format(home=home, ports=ports))
    for index in range(2):  # Slurm only looks whether a GPU's file is there
        (home / f"gpu{index}").symlink_to("/dev/null")
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-1]\n")


def _own_network(home, start):
    """The prefix that runs a command in a new network namespace; empty where the machine allows none."""
    if not shutil.which("unshare") or not shutil.which("nsenter"):
        return []
    lines = f"ip link set lo up && ip addr add 127.0.0.2/8 dev lo && touch {home}/network && exec sleep infinity"
    holder = start("network", "unshare", "--net", "sh", "-c", lines)
    wait_for(lambda: (home / "network").exists() or holder.poll() is not None)
    return [shutil.which("nsenter"), f"--target={holder.pid}", "--net"] if holder.poll() is None else []
