"""The watchdog's loop. It reacts to its rank, to other watchdogs, and to the clock."""

import json
import os
import selectors
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from . import links, verdicts
from .judge import OTHER_FAULTS_SECONDS, Judge
from .links import Connection, Message
from .output import write
from .rank import Rank
from .verdicts import Activity, Fault, Verdict

_TICK_SECONDS = 0.2
_START_UP_SECONDS = 4.0  # of waiting, before it looks for ranks that have gone
_JUDGE_SECONDS = 10.0  # of silence, after which the judge is taken to be lost
_HELLO_BYTES, _HELLO_SECONDS, _EXAMINERS = 512, 5.0, 64


class Watchdog:
    def __init__(self, setting: Message) -> None:
        self._rank, self._size, self._pmi = Rank(setting), setting["size"], setting["pmi"]
        self._selector = selectors.DefaultSelector()
        self._own = Connection(socket.socket(fileno=setting["link"]))
        self._read(self._own, self._from_rank)
        if self._rank.handle is not None:
            self._selector.register(self._rank.handle, selectors.EVENT_READ, self._check_rank)
        self._judge = Judge(self._size, self._ask_all)
        self._judge_alone()
        self._is_starting, self._is_linked = True, False
        self._fault: Message = {}
        """The rank's, once it has been reported."""
        self._server: socket.socket | None = None
        self._invitation: Message = {}
        self._strangers: dict[Connection, float] = {}
        self._examiners, self._bell = ThreadPoolExecutor(_EXAMINERS), socket.socketpair()
        self._examined: deque[tuple[Connection, Message, bool]] = deque()
        self._selector.register(self._bell[0], selectors.EVENT_READ, self._admit)
        self._members: dict[Connection, int] = {}
        self._to_judge: Connection | None = None
        self._judge_host, self._is_deputy, self._unanswered = "", False, 0.0

    def run(self) -> NoReturn:
        ticked = 0.0
        while True:
            for key, _ in self._selector.select(_TICK_SECONDS):
                if key.fd in self._selector.get_map():
                    key.data()
            if time.monotonic() > ticked + _TICK_SECONDS:
                ticked = time.monotonic()
                self._tick()
            if verdict := self._judge.verdict():
                self._pronounce(verdict)

    def _read(self, link: Connection, handle: Callable[[Connection, Message], None]) -> None:
        """A link that closes gives a last message, "closed"."""

        def ready() -> None:
            messages = link.receive()
            for message in [{"kind": "closed"}] if messages is None else messages:
                handle(link, message)
            if messages is None:
                self._close(link)

        self._selector.register(link.socket, selectors.EVENT_READ, ready)

    def _close(self, link: Connection) -> None:
        if link.socket.fileno() >= 0:
            with suppress(KeyError):  # it is being examined
                self._selector.unregister(link.socket)
            link.socket.close()
        self._strangers.pop(link, None)
        self._members.pop(link, None)

    def _tick(self) -> None:
        rank, timeout = self._rank, self._judge.timeout
        self._check_rank()
        if rank.is_orphan:  # its launcher was killed
            self._end(verdicts.FAILED)
        rank.observe()
        for link in [x for x, since in self._strangers.items() if time.monotonic() > since + _HELLO_SECONDS]:
            self._close(link)
        if self._is_starting and rank.status.wait:
            rank.note_segments()
            if rank.waited > min(timeout, _START_UP_SECONDS) and (verdict := rank.start_up_verdict(timeout)):
                self._pronounce(verdict)
        elif rank.waited > timeout and not rank.is_finished:
            self._overdue()
        elif not self._fault:
            self._unanswered = 0.0
        if self._to_judge and self._fault:
            self._expect_answer()

    def _overdue(self) -> None:
        rank = self._rank
        if self._is_linked:
            self._report("overdue")
            self._expect_answer()
        elif rank.waited > self._judge.timeout + self._judge.patience:
            text = f"another rank stalled, and the timeout of {self._judge.timeout:g} s has passed."
            self._pronounce(verdicts.stall(text, f"Rank {rank.number} waited in {rank.status.place}."))

    def _expect_answer(self) -> None:
        self._unanswered += _TICK_SECONDS
        if self._to_judge and self._unanswered > _JUDGE_SECONDS:
            self._lose_judge("does not answer: its host may be down, frozen or cut off.", verdicts.STALLED)

    def _check_rank(self) -> None:
        rank, now = self._rank, time.time()
        if not rank.has_ended:
            return
        if rank.handle is not None and rank.handle in self._selector.get_map():
            self._selector.unregister(rank.handle)
        if not self._fault:
            for message in self._last_words():
                self._from_rank(self._own, message)
        if self._fault:
            return
        own_code = rank.exit_code()
        text, code = rank.ending(own_code)
        is_killed = code in verdicts.KILLS
        if not self._is_linked and (
            (own_code == 0 and self._is_starting) or (is_killed and not self._is_first_to_end())
        ):
            self._end(code)
        self._report_fault("end", text, code, now)

    def _last_words(self) -> list[Message]:
        if self._own.socket.fileno() < 0:
            return []
        self._own.socket.setblocking(False)
        return self._own.receive() or []

    def _is_first_to_end(self) -> bool:
        """With no links: a launcher that has ended the host's other ranks as well gives its own reason."""
        time.sleep(2 * _TICK_SECONDS)
        return bool(self._rank.neighbours().keys() - {self._rank.number})

    def _report_fault(self, cause: str, text: str, code: int, when: float, origin: int | None = None) -> None:
        self._fault = {"cause": cause, "text": text, "code": code, "time": when, "origin": origin}
        self._report("fault", **self._fault)

    def _report(self, kind: str, **fields: Any) -> None:
        if self._to_judge:
            self._to_judge.send(kind, **fields)
        else:
            self._hear(self._rank.number, {"kind": kind, **fields})

    def _from_rank(self, link: Connection, message: Message) -> None:
        match message["kind"]:
            case "timeout":
                self._judge.timeout = message["seconds"]
            case "listen" | "connect" as kind:
                try:
                    link.send("done", **(self._listen if kind == "listen" else self._connect)(message))
                except OSError as error:
                    link.send("done", problem=error.strerror or str(error))
            case "joined":
                self._joined(message["rank"], message["size"], message["linked"])
            case "fault":
                self._report_fault(message["cause"], message["text"], message["code"], time.time(), message["origin"])
            case "exiting":
                self._rank.said_code = message["code"]
            case "finished":
                self._rank.is_finished = True
                self._report("finished", code=message["code"])
            case "bye":
                self._unlink()
                self._rank.drain_output(60)
                os._exit(0)

    def _listen(self, message: Message) -> Message:
        self._server, self._invitation = links.listen(message["size"], message["one_host"])
        self._selector.register(self._server, selectors.EVENT_READ, partial(self._accept, self._server))
        return self._invitation | {"host": self._rank.host}

    def _accept(self, server: socket.socket) -> None:
        try:
            link = Connection(server.accept()[0], _HELLO_BYTES)
        except OSError:
            return
        self._strangers[link] = time.monotonic()
        self._read(link, self._from_member)

    def _connect(self, message: Message) -> Message:
        self._to_judge = links.connect(message["invitation"], message["rank"], self._rank.host, message["is_beside"])
        self._judge_host, self._is_deputy = message["invitation"]["host"], message["is_deputy"]
        self._read(self._to_judge, self._from_judge)
        self._is_linked = True
        return {}

    def _joined(self, number: int, size: int, linked: bool) -> None:
        self._rank.note_segments()
        self._rank.renumber(number)
        self._is_starting, self._is_linked, self._size, self._judge.size = False, linked, size, size
        if self._server:
            self._selector.unregister(self._server)
            self._server.close()
        if not linked:
            self._unlink()
        elif number == 0:
            self._judge.patience = OTHER_FAULTS_SECONDS

    def _unlink(self) -> None:
        for link in filter(None, (self._to_judge, *self._members)):
            link.send("bye")
            self._close(link)
        self._to_judge, self._is_linked = None, False
        self._judge_alone()
        if self._fault:
            self._report("fault", **self._fault)

    def _judge_alone(self) -> None:
        """Lower ranks speak first, and end the job, so that an error that all meet is still shown once."""
        number = self._rank.number
        self._judge.hosts = {number: self._rank.host}
        self._judge.patience = number and 1.5 + 2 * number / self._size

    def _from_member(self, link: Connection, message: Message) -> None:
        if link in self._members:
            rank = self._members[link]
            if message["kind"] == "bye":
                self._judge.note_exit(rank, 0)
                self._close(link)
            elif message["kind"] == "closed":
                self._judge.note_fault(rank, Fault(rank, self._judge.hosts[rank], time.time(), "end", *verdicts.LOST))
            else:
                self._hear(rank, message)
        elif link in self._strangers and message["kind"] == "hello":
            del self._strangers[link]
            self._selector.unregister(link.socket)
            self._examiners.submit(self._examine, link, message)
        else:
            self._close(link)

    def _examine(self, link: Connection, hello: Message) -> None:
        """On a thread of its own, since a stranger may fall silent."""
        self._examined.append((link, hello, links.share_key(link, self._invitation["key"], is_judge=True)))
        self._bell[1].send(b"!")

    def _admit(self) -> None:
        self._bell[0].recv(1)
        link, hello, has_key = self._examined.popleft()
        if not has_key:
            return link.socket.close()
        self._members[link], self._judge.hosts[hello["rank"]] = hello["rank"], hello["host"]
        link.most_bytes = links.MOST_BYTES
        self._read(link, self._from_member)
        link.send("welcome")

    def _hear(self, rank: int, message: Message) -> None:
        judge = self._judge
        match message["kind"]:
            case "fault":
                origin = message["origin"] if message["origin"] in judge.hosts else rank
                fields = (message[name] for name in ("time", "cause", "text", "code"))
                judge.note_fault(rank, Fault(origin, judge.hosts[origin], *fields))
            case "finished":
                judge.note_exit(rank, message["code"])
            case "overdue":
                judge.look_into_waits()
            case "state":
                judge.note_state(rank, Activity(*message["state"]))

    def _ask_all(self, with_stack: bool) -> None:
        for link in self._members:
            link.send("ask", with_stack=with_stack)
        self._report("state", state=self._rank.state(with_stack))

    def _from_judge(self, link: Connection, message: Message) -> None:
        self._unanswered = 0.0
        match message["kind"]:
            case "ask":
                self._report("state", state=self._rank.state(message["with_stack"]))
            case "end":
                self._end(message["code"])
            case "bye":
                self._unlink()
            case "closed" if link is self._to_judge:
                self._lose_judge(*verdicts.LOST)

    def _lose_judge(self, text: str, code: int) -> NoReturn:
        if self._is_deputy:
            status = self._rank.status
            waits = f"\nRank {self._rank.number} waited in {status.place}." if status.wait else ""
            self._pronounce(Verdict(f"shardwright: rank 0 (on {self._judge_host}) {text}{waits}", code))
        time.sleep(2)  # the launcher may end the deputy as soon as this rank has gone
        self._end(code)

    def _pronounce(self, verdict: Verdict) -> NoReturn:
        self._rank.drain_output(1)
        write(2, verdict.text.encode(errors="replace") + b"\n")
        time.sleep(0.2)  # a launcher drops the output that it has not passed on yet
        if self._pmi is not None:  # MPI_Abort would send the same, and gives the launcher its exit code
            write(self._pmi, f"cmd=abort exitcode={verdict.code}\n".encode())
            time.sleep(0.1)
        for link in self._members:
            link.send("end", code=verdict.code)
        self._end(verdict.code)

    def _end(self, code: int) -> NoReturn:
        self._rank.status.exit_code = code
        self._own.send("end", code=code, linked=self._is_linked)
        self._rank.kill(0.5 if self._is_linked else 2)
        self._rank.drain_output(1)
        os._exit(0)


def main() -> None:
    """Slurm sends its signals to every process of a job, and the watchdog must outlast its rank."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    Watchdog(json.loads(sys.argv[1])).run()
