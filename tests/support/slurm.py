"""A real Slurm of one node, inside namespaces of its own, with all its files in one folder."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.hosts import namespace

# With no address but 127.0.0.1, Slurm resolves no name. This interface leads nowhere.
_INTERFACE = "ip link add end0 up type veth peer name end1; ip link set end1 up; ip addr add 192.0.2.9/24 dev end0"
_MUNGE_FILES = ("socket", "key-file", "pid-file", "seed-file")
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
TmpFS={folder}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=node NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=node Default=YES
"""


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{what} did not happen within {seconds} s"
        time.sleep(0.3)


@contextmanager
def slurm():
    """Gives a function that runs a command on the node."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun", "munged"))):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client, munge and libpmix-dev")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        node = stack.enter_context(namespace("node", folder))
        node.run("sh", "-ec", _INTERFACE)
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which is never used; the node has none
        (folder / "spool").mkdir()
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}

        def start(*words):
            daemon = subprocess.Popen([*node.enter, *words], env=os.environ | variables)
            stack.callback(daemon.wait, 60)
            stack.callback(daemon.terminate)

        def run(*words, env=None, **options):
            return node.run(*words, env=variables | (env or {}), **options)

        def cancel_jobs():
            run("scancel", "--partition=all")
            wait_for(lambda: not run("squeue", "--noheader").stdout, 90, "the end of all jobs")

        files = (f"--{name}={folder}/munge.{name.removesuffix('-file')}" for name in _MUNGE_FILES)
        folder.chmod(0o755)
        start("munged", "--foreground", *files)
        wait_for((folder / "munge.socket").exists, 30, "munged's start")
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: run("sinfo", "--noheader", "--format=%t", expect=None).stdout == "idle\n", 30, "Slurm's start")
        stack.callback(cancel_jobs)
        yield run
