"""Hosts for tests: namespaces that the test makes itself, which reach nothing but each other."""

import os
import shlex
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from support.jobs import command

WHEEL = {"MPI4PY_LIBMPI": ""}
OPEN_MPI = {"MPI4PY_LIBMPI": "libmpi.so.40"}
PRETENDED_HOSTS = WHEEL | {"MPIR_CVAR_NUM_CLIQUES": "2"}
"""MPICH deals the ranks of one machine to two hosts in turn."""

needs_open_mpi = pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Debian's openmpi-bin")

ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2"}
LINK_BYTES_PER_SECOND = 5e6
_TOOLS = ("unshare", "nsenter", "ip", "tc", "mount", "hostname")

# As ssh does, it starts a shell in another folder, with none of the caller's variables.
_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
case $host in
{cases}
*) echo "ssh: Could not resolve hostname $host" >&2; exit 255;;
esac
exec $enter --wd=/ env -i PATH=/usr/bin:/bin HOME=/ sh -c "$*"
"""


class Namespace:
    """It has its own network, name, /dev/shm and boot id, by which UCX knows a host."""

    def __init__(self, pid):
        self.pid = pid
        self.enter = ["nsenter", f"--target={pid}", "--net", "--uts", "--mount", "--ipc"]

    def run(self, *words, cwd="/", **options):
        return command(*self.enter, f"--wdns={cwd}", *words, **options)


@contextmanager
def namespace(name, folder):
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")
    names, boot_id = folder / f"{name}.hosts", folder / f"{name}.boot_id"
    names.write_text(
        f"127.0.0.1 localhost {name * (name not in ADDRESSES)}\n"
        + "".join(f"{x} {host}\n" for host, x in ADDRESSES.items())
    )
    boot_id.write_text(f"{uuid.uuid4()}\n")
    script = f"""
        hostname {name}
        mount -t tmpfs tmpfs /dev/shm
        mount -t sysfs sysfs /sys
        mount --bind {shlex.quote(str(names))} /etc/hosts
        mount --bind {shlex.quote(str(boot_id))} /proc/sys/kernel/random/boot_id
        ip link set lo up
        echo ready
        exec cat
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    words = ["unshare", "--net", "--uts", "--mount", "--ipc", "sh", "-ec", script]
    with subprocess.Popen(words, text=True, **pipes) as holder:  # it ends when its input is closed
        if (said := holder.stdout.readline()) != "ready\n":
            pytest.skip(f"cannot make namespaces: {said}")
        yield Namespace(holder.pid)


@contextmanager
def two_hosts(folder, rate=LINK_BYTES_PER_SECOND):
    """Gives a function that runs the `shardwright` command on alpha, whose slow link to beta is named "wire". Its
    attribute `hosts` has both."""
    with ExitStack() as stack:
        hosts = {name: stack.enter_context(namespace(name, folder)) for name in ADDRESSES}
        alpha, beta = hosts.values()
        _set_up(alpha, f"ip link add wire type veth peer name wire netns {beta.pid}")
        for name, host in hosts.items():
            _set_up(host, f"ip address add {ADDRESSES[name]}/24 dev wire; ip link set wire up")
            _set_up(
                host, f"tc qdisc add dev wire root tbf rate {rate:.0f}bps burst {max(rate / 500, 16384):.0f} latency 1s"
            )
        ssh = folder / "ssh"
        ssh.write_text(_SSH.format(cases="\n".join(f"{x}) enter='{' '.join(hosts[x].enter)}';;" for x in hosts)))
        ssh.chmod(0o755)

        def shardwright(*words, env=None, **options):
            path = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
            return alpha.run(sys.executable, "-m", "shardwright", *words, env=path | (env or {}), **options)

        shardwright.hosts = alpha, beta
        yield shardwright


def _set_up(host, script):
    done = host.run("sh", "-ec", script, expect=None)
    if done.returncode:
        pytest.skip(f"cannot join namespaces by a slow link: {done.stderr}")
