import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shardwright.runtime.job.watchdog import links, verdicts
from shardwright.runtime.job.watchdog.output import Tagger
from shardwright.runtime.job.watchdog.verdicts import Activity, Fault

HOSTS = {0: "a", 1: "a", 2: "b"}
WAITING = Activity("step", 11.0)


def judged(*states):
    found = verdicts.of_states({rank: x for rank, x in enumerate(states) if x is not None}, HOSTS, 10.0)
    return found and found.text


def test_the_culprit_is_the_rank_that_does_not_wait():
    assert "rank 2 (on b) stalled" in judged(WAITING, Activity("the send of x", 3.0), Activity())
    assert "rank 1 (on a) stalled" in judged(WAITING, WAITING._replace(stopped=True), WAITING)
    assert "b may be down" in judged(WAITING, WAITING, None)
    assert "every rank waiting" in judged(WAITING, WAITING, WAITING)
    assert not judged(Activity("step", 9.0), Activity(), Activity())
    assert not judged(Activity(), Activity(finished=True), Activity(finished=True))


def test_our_own_long_work_has_a_longer_limit_that_excuses_no_other_rank():
    planning = Activity(at_length=True)
    assert not judged(planning, WAITING, WAITING)
    assert "rank 0 (on a) stalled" in judged(planning, WAITING, Activity("step", 601.0))
    assert "rank 0 (on a) stalled" in judged(planning._replace(stopped=True), WAITING, WAITING)
    assert "rank 2 (on b) stalled" in judged(planning, WAITING, Activity())


def test_what_only_follows_from_a_fault_is_left_out():
    def killed(rank, time, lacked_memory):
        return Fault(rank, HOSTS[rank], time, "end", *verdicts.ending(-9, "", lacked_memory))

    faults = [killed(0, 2.0, True), Fault(1, "a", 0.5, "echo", "MPI.Exception", 1), killed(2, 1.0, True)]
    text, code = verdicts.of_faults(faults, 3)
    assert text.startswith("shardwright: rank 2 (on b) was killed by the kernel: out of memory") and "\n" not in text
    assert code == 137


def test_a_link_refuses_what_is_too_long_or_no_message():
    for data in (b"x" * 600, b"[1]\n", b"\xff\n", b'{"kind": "' + b"x" * 600 + b'"}\n'):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.sendall(data)
            assert links.Connection(ours, 512).receive() is None


@pytest.mark.parametrize("theirs", ["ab" * 32, "cd" * 32])
def test_each_end_proves_that_it_has_the_key_without_sending_it(theirs, monkeypatch):
    sent, send, (ours, other) = [], links.Connection.send_bytes, socket.socketpair()
    monkeypatch.setattr(links.Connection, "send_bytes", lambda self, data: (sent.append(data), send(self, data)))
    with ours, other, ThreadPoolExecutor() as pool:
        judge = pool.submit(links.share_key, links.Connection(ours), "ab" * 32, True)
        assert links.share_key(links.Connection(other), theirs, False) == judge.result() == (theirs == "ab" * 32)
    assert len(sent) == (6 if judge.result() else 3), "the judge answers no challenge of a stranger's"
    assert not any(key in data for data in sent for key in (b"abab", b"\xab" * 8))


@pytest.mark.parametrize("answer", [b"", b'{"kind": "bytes", "hex": "zz"}\n', b'{"kind": "bytes", "hex": [1]}\n'])
@pytest.mark.parametrize("is_judge", [True, False])
def test_nonsense_is_no_answer_to_a_challenge(answer, is_judge):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(answer)
        theirs.shutdown(socket.SHUT_WR)
        assert not links.share_key(links.Connection(ours), "key", is_judge)


def test_a_rank_on_another_host_tries_its_own_addresses_last(monkeypatch):
    monkeypatch.setattr(links.psutil, "net_if_addrs", lambda: {"bridge": [SimpleNamespace(address="192.0.2.1")]})
    invitation = {"addresses": [[name, 9] for name in ("127.0.0.1", "192.0.2.1", "192.0.2.7")]}
    assert [name for name, _ in links.addresses_to_try(invitation, False)] == ["192.0.2.7", "127.0.0.1", "192.0.2.1"]
    assert links.addresses_to_try(invitation, True) == [["127.0.0.1", 9]]


def test_every_line_is_tagged_once_however_it_was_written():
    (source, sink), (result, target) = os.pipe(), os.pipe()
    tagger = Tagger(source, target, 2)
    for part in (b"a\nb", b"c\r\n\n", b"\r1%\r2%", b"\xff"):
        os.write(sink, part)
    tagger.drain(10)
    assert os.read(result, 999) == b"".join(b"[rank 2] %b\n" % x for x in (b"a", b"bc", b"", b"1%", b"2%\xff"))
