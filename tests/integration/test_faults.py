import os
import re
import signal
import socket
import sys
import time

import psutil
import pytest
from support.faults import NOTES, assert_nothing_is_left, finished, job, launch_words, notes, outcome
from support.hosts import WHEEL, needs_open_mpi, two_hosts
from support.jobs import PROGRAMS, command, shardwright, slow

FAILING, STOPPING = PROGRAMS / "failing.py", PROGRAMS / "stopping.py"
HOST = socket.gethostname()

ENDINGS = {
    "exception": (1, "rank {} of 3 failed with an exception, on {}:"),
    "segfault": (139, "rank {} (on {}) crashed with SIGSEGV"),
    "kill": (137, "rank {} (on {}) was killed by SIGKILL"),
    "os_exit": (4, "rank {} (on {}) exited with code 4"),
    "c_exit": (1, "rank {} (on {}) exited with code 0"),
    "sys_exit": (3, "rank {} (on {}) exited with code 3"),
}


def under_open_mpi(*values):
    return pytest.param("open_mpi", *values, marks=[pytest.mark.slow, needs_open_mpi])


def script(folder, text):
    (folder / "script.py").write_text(f"import os, sys, time\nimport numpy as np\nimport shardwright as sw\n{text}")
    return folder / "script.py"


def assert_said_once(done, message):
    assert done.stderr.count(message) == done.stderr.count("shardwright: ") == 1, done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    ("launcher", "how", "culprit", "others"),
    [
        ("careless", "kill", 0, "kernel"),
        ("mpiexec", "segfault", 1, "mpi"),
        slow("run", "segfault", 1, "collective"),
        slow("mpiexec", "exception", 2, "mpi"),
        *(slow(launcher, how, 1, "step") for launcher in ("run", "mpiexec", "careless") for how in list(ENDINGS)[:-1]),
        *(slow("mpiexec", how, 0, "kernel") for how in ENDINGS),
        slow("run", "sys_exit", 2, "mpi"),
        slow("mpiexec", "exception", 1, "start"),
        slow("careless", "segfault", 1, "start"),
        *(under_open_mpi(how, 1, "barrier") for how in ("exception", "kill", "os_exit")),
    ],
)
def test_a_rank_that_ends_is_named_with_how_within_10_seconds(tmp_path, launcher, how, culprit, others):
    done, (code, message) = finished(launcher, 3, tmp_path, FAILING, how, culprit, others), ENDINGS[how]
    assert_said_once(done, message.format(culprit, HOST))
    assert done.returncode == code and done.time - notes(tmp_path)[culprit]["time"] < 10
    assert ("in go_wrong" in done.stderr) == (how in ("exception", "segfault"))


@pytest.mark.parametrize(
    ("launcher", "how", "others", "code", "message"),
    [
        (
            "mpiexec",
            "sys_exit",
            "barrier",
            3,
            "rank 0 called barrier, but rank 1 has finished (it exited with code 3 on",
        ),
        slow("run", "finish", "step", 2, "rank 0 called step, but rank 1 has finished"),
        slow("careless", "finish", "collective", 1, f"rank 1 (on {HOST}) exited too early"),
        slow("mpiexec", "finish", "start", 1, f"rank 1 (on {HOST}) exited before MPI had started"),
    ],
)
def test_a_rank_that_finishes_while_others_wait(tmp_path, launcher, how, others, code, message):
    done = finished(launcher, 3, tmp_path, FAILING, how, 1, others)
    assert_said_once(done, message)
    assert done.returncode == code and done.time - notes(tmp_path)[1]["time"] < 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "how", "culprit", "others", "said"),
    [
        ("run", "sleep", 1, "collective", r"in go_wrong.*Ranks 0 and 2 waited in the all_reduce of .*, within step"),
        ("mpiexec", "stop", 0, "comm", r"Rank 0 is stopped.*Ranks 1 and 2 waited in comm.all_reduce"),
        ("careless", "loop", 2, "step", r"in loop.*Ranks 0 and 1 waited in step"),
        ("run", "hold_the_gil", 0, "gather", r"in match.*Ranks 1 and 2 waited in barrier"),
        ("mpiexec", "sleep", 1, "start", "waited in start-up"),
        under_open_mpi("sleep", 1, "barrier", "Ranks 0 and 2 waited in barrier"),
    ],
)
def test_a_stalled_rank_is_named_with_the_collective(tmp_path, launcher, how, culprit, others, said):
    from_the_start = {"SHARDWRIGHT_TIMEOUT": "2"} if others == "start" else {}
    done = finished(launcher, 3, tmp_path, FAILING, how, culprit, others, 2, env=from_the_start)
    assert_said_once(done, f"rank {culprit} (on {HOST}) stalled, and the timeout of 2 s")
    assert re.search(said, done.stderr, re.DOTALL) and done.returncode == 124
    assert 1 < done.time - notes(tmp_path)[culprit]["time"] < 12


@pytest.mark.slow
def test_a_short_timeout_spares_our_own_long_work_and_a_rank_that_works_on_alone(tmp_path):
    text = """
from shardwright.runtime.job.world import world
world().from_first("plan", lambda: time.sleep(6))
try:
    sys.exit(1)
except SystemExit:
    pass
if sw.rank() == 0:
    time.sleep(7)
    print("done")
"""
    done = shardwright("run", "-n", 2, "--timeout", 2, script(tmp_path, text))
    assert (done.stdout, done.stderr) == ("done\n", "")


def test_an_error_that_ranks_share_is_shown_once_and_another_is_not_lost(tmp_path):
    text = "sw.barrier()\nraise ValueError('alone' if sw.rank() == 1 else 'shared')"
    said = finished("run", 3, tmp_path, script(tmp_path, text)).stderr
    assert said.count("ValueError: shared") == said.count("ValueError: alone") == 1
    assert "ranks 0 and 2 of 3 failed" in said and "rank 1 of 3 failed" in said


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["run", under_open_mpi()])
def test_ranks_that_disagree_are_caught_and_their_output_is_tagged(tmp_path, launcher):
    done = finished(launcher, 2, tmp_path, PROGRAMS / "disagreeing.py", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.replace("[rank 1] done 1\n", "", 1) == "done 0\nno newline" != done.stdout
    assert "[rank 1] no newline\n" in done.stderr and done.stderr.count("all take rank 0's") == 1


def send(number, target, process, folder):
    pids = notes(folder, 2)
    if target == "group":
        os.killpg(process.pid, number)
    elif target == "every process":  # as Slurm does
        for below in psutil.Process(pids[0]["pid"]).parent().children(recursive=True):
            below.send_signal(number)
    else:
        os.kill(process.pid if target == "command" else pids[1]["pid"], number)


@pytest.mark.parametrize(
    ("launcher", "number", "target"),
    [
        ("run", signal.SIGINT, "group"),
        slow("run", signal.SIGTERM, "command"),
        slow("run", signal.SIGUSR1, "command"),
        slow("run", signal.SIGTERM, "rank"),
        slow("mpiexec", signal.SIGINT, "group"),
        slow("mpiexec", signal.SIGTERM, "command"),
        slow("mpiexec", signal.SIGUSR1, "command"),
        slow("mpiexec", signal.SIGINT, "rank"),
        slow("careless", signal.SIGTERM, "every process"),
        under_open_mpi(signal.SIGUSR1, "command"),
    ],
)
def test_a_signal_stops_all_listening_ranks_at_one_step(tmp_path, launcher, number, target):
    with job(launcher, 2, tmp_path, STOPPING, "listening") as process:
        send(number, target, process, tmp_path)
        done = outcome(process)
    first, second = re.findall(r"signal (\d+) at step (\d+)", done.stdout)
    assert first == second and int(first[0]) == number and done.returncode == 75
    without_open_mpis_banners = re.sub(r"(?s)(-{74}\n).*?\1", "", done.stderr)
    assert launcher != "run" or (not without_open_mpis_banners and len(done.stdout.splitlines()) == 2)


def test_a_signal_that_comes_as_a_listening_script_shuts_down_leaves_its_exit_code(tmp_path):
    text = """
from shardwright.runtime.job.world import world
class Late:
    def __del__(self, kill=os.kill, pid=os.getpid()):
        kill(pid, 15)
world().listen_for_stop()
late = Late()
sys.exit(75)
"""
    command(sys.executable, script(tmp_path, text), expect=75)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "number", "target", "message"),
    [
        ("run", signal.SIGUSR1, "rank", f"rank 1 (on {HOST}) was killed by SIGUSR1"),
        ("run", signal.SIGINT, "group", "interrupted"),
        ("run", signal.SIGTERM, "command", "every rank was killed by SIGTERM"),
        ("mpiexec", signal.SIGINT, "rank", "interrupted"),
        ("mpiexec", signal.SIGTERM, "command", "every rank was killed by SIGTERM"),
    ],
)
def test_a_signal_that_nobody_listens_for_ends_the_job(tmp_path, launcher, number, target, message):
    with job(launcher, 2, tmp_path, STOPPING, "deaf") as process:
        send(number, target, process, tmp_path)
        sent, done = time.time(), outcome(process)
    assert_said_once(done, message)
    assert done.returncode == 128 + number and done.time - sent < 5


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "target"), [("run", "group"), ("mpiexec", "group"), ("run", "rank")])
def test_a_second_ctrl_c_always_ends_the_job(tmp_path, launcher, target):
    with job(launcher, 2, tmp_path, STOPPING, "stubborn") as process:
        send(signal.SIGINT, target, process, tmp_path)
        time.sleep(1)
        assert process.poll() is None
        send(signal.SIGINT, target, process, tmp_path)
        sent, done = time.time(), outcome(process)
    assert done.time - sent < 5 and "Traceback" not in done.stderr
    assert done.returncode in ((130,) if launcher == "run" else (0, 255))  # Hydra gives either, whatever it runs


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["run", "mpiexec", under_open_mpi()])
def test_nothing_outlives_a_command_that_is_killed(tmp_path, launcher):
    with job(launcher, 2, tmp_path, STOPPING, "stubborn") as process:
        send(signal.SIGKILL, "command", process, tmp_path)
        assert outcome(process).returncode == -signal.SIGKILL
    assert notes(tmp_path)[0]["files"]


_FAILS_AT_FIRST = """
restart = int(os.environ.get("SHARDWRIGHT_RESTART", 0))
sw.barrier()
if sw.rank() == sw.world_size() - 1 and restart < 2:
    {}
sw.barrier()
"""


@pytest.mark.parametrize(
    ("ranks", "fault", "allowed", "code", "restarts"),
    [
        (1, "os._exit(9)", 1, 9, 1),
        slow(1, "os._exit(9)", 2, 0, 2),
        slow(2, "os.kill(os.getpid(), 9)", 3, 0, 2),
        slow(2, "1 / 0", 1, 1, 1),
        slow(2, "raise sw.ShardwrightError('no')", 1, 2, 0),
        slow(1, "sys.exit(75)", 1, 75, 0),
    ],
)
def test_a_failed_job_is_started_again(tmp_path, ranks, fault, allowed, code, restarts):
    file = script(tmp_path, _FAILS_AT_FIRST.format(fault))
    said = shardwright("run", "-n", ranks, "--max-restarts", allowed, file, expect=code).stderr
    assert re.findall(rf"Restart (\d) of {allowed}", said) == [str(i + 1) for i in range(restarts)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--max-restarts", 1), "Start them with -n or --hosts"),
        (("--hosts", "a"), "Leave out --hosts"),
        (("--timeout", 0), "Give seconds above 0"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(tmp_path, flags, message):
    done = finished("mpiexec", 2, tmp_path, "-m", "shardwright", "run", *flags, STOPPING)
    assert_said_once(done, message)
    assert done.returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"), [("kill", "rank 2 (on beta) was killed"), ("sleep", "rank 2 (on beta) stalled")]
)
def test_a_fault_on_another_host(tmp_path, how, message):
    with two_hosts(tmp_path) as on_alpha:
        words = ("run", "--hosts", "alpha:2,beta:1", FAILING, how, 2, "collective", 3)
        done = on_alpha(*words, env={NOTES: str(tmp_path)}, expect=None)
        warning, _, done.stderr = done.stderr.partition("\n")
        assert "shardwright calibrate" in warning
        assert_said_once(done, message)
        assert_nothing_is_left(tmp_path)


@pytest.mark.slow
def test_watchdogs_that_cannot_link_say_so_once_and_still_end_the_job(tmp_path):
    text = """
from shardwright.runtime.job import faults
ask = faults.ask_watchdog
faults.ask_watchdog = lambda kind, **fields: {"problem": "refused"} if kind == "connect" else ask(kind, **fields)
sw.barrier()
if sw.rank() == 1:
    os.kill(os.getpid(), 9)
sw.barrier()
"""
    done = finished("careless", 3, tmp_path, script(tmp_path, text))
    assert done.stderr.count("cannot link up") == done.stderr.count(f"rank 1 (on {HOST}) was killed") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "code", "said"),
    [("64m", 0, ""), ("5m", 0, "nearly full"), ("512k", 0, "nearly full"), ("4k", 2, "/dev/shm is full")],
)
def test_a_small_dev_shm(tmp_path, size, code, said):
    steps = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && "$@"; code=$?; sleep 1; ls /dev/shm; exit $code'
    private = ("unshare", "--mount", "sh", "-c", steps, "sh")
    if sys.platform != "linux" or command(*private, "true", expect=None).returncode:
        pytest.skip("cannot make a mount namespace")
    text = """
time.sleep(int(os.environ["PMI_RANK"]))  # by then, the other's MPI has taken some of the room
total = sw.comm.all_reduce(np.full(1 << 25, sw.rank() + 1, np.float32))
assert (total == 3).all()
"""
    words = (*launch_words("mpiexec", 2), script(tmp_path, text))
    done = command(*private, *words, env=WHEEL | {"SHARDWRIGHT_TIMEOUT": "30"}, expect=code)
    assert done.stderr.count(said) == 1 if said else not done.stderr
    assert not done.stdout, "files were left"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["run", under_open_mpi()])
def test_an_array_over_2_gib(tmp_path, launcher):
    text = """
from shardwright.runtime.job.world import world
job, count = world(), (1 << 29) + 3
def check(array):
    assert array.size == count and (array[::4099] == np.arange(0, count, 4099)).all() and array[-1] == count - 1
whole = job.from_first("test", lambda: np.arange(count, dtype=np.int32))
check(whole)
check(job.gather(whole if job.rank == 1 else None)[1])
check(sw.comm.broadcast(whole, 1))
whole *= job.rank
job.broadcast(whole, 1)
check(whole)
"""
    done = finished(launcher, 2, tmp_path, script(tmp_path, text))
    assert done.returncode == 0, done.stderr
