"""Connections that carry JSON objects, one on a line, and how a job's watchdogs make theirs."""

import json
import os
import resource
import socket
import sys
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any

import psutil

Message = dict[str, Any]

MOST_BYTES = 1 << 20
MOST_CHARACTERS = 1 << 16
"""Of a text within a message. Escapes make it 12 times as long at most."""

_LOOPBACK = "127.0.0.1"
_SEND_SECONDS = 2.0
_CONNECT_SECONDS, _ALL_ATTEMPTS_SECONDS = 3.0, 15.0


class Connection:
    def __init__(self, connection: socket.socket, most_bytes: int = MOST_BYTES) -> None:
        self.socket, self.most_bytes, self._unread = connection, most_bytes, b""
        connection.settimeout(_SEND_SECONDS)

    def send(self, kind: str, **fields: Any) -> None:
        """A broken link shows when it is read."""
        with suppress(OSError):
            self.socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def receive(self) -> list[Message] | None:
        """The whole messages that have come. None if the link is closed, or carries something else."""
        try:
            data = self.socket.recv(1 << 16)
            *lines, self._unread = (self._unread + data).split(b"\n")
            if not data or max(map(len, [*lines, self._unread])) > self.most_bytes:
                return None
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError):
            return None
        return messages if all(isinstance(x, dict) and "kind" in x for x in messages) else None

    def answer(self, seconds: float) -> Message | None:
        """The next message, when only one is due."""
        self.socket.settimeout(seconds)
        while (messages := self.receive()) == []:
            pass
        self.socket.settimeout(_SEND_SECONDS)
        return messages[0] if messages else None

    def send_bytes(self, data: bytes) -> None:
        self.send("bytes", hex=data.hex())

    def recv_bytes(self, _most: int) -> bytes:
        return bytes.fromhex(str((self.answer(_CONNECT_SECONDS) or {}).get("hex", "")))


def share_key(link: Connection, key: str, is_judge: bool) -> bool:
    """Whether both ends know a key, which neither sends. The judge answers only one that has answered it."""
    try:
        for turn in (deliver_challenge, answer_challenge)[:: 1 if is_judge else -1]:
            turn(link, key.encode())  # type: ignore[arg-type]
    except (AuthenticationError, AssertionError, ValueError, OSError):
        return False
    return True


def listen(ranks: int, one_host: bool) -> tuple[socket.socket, Message]:
    """The judge's socket, and an invitation to it, with a key that travels over MPI alone."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 2 * ranks + 64), hard), hard))
    addresses: list[Any]
    if one_host and sys.platform == "linux":
        server, addresses = socket.socket(socket.AF_UNIX), [f"\0shardwright-{os.urandom(8).hex()}"]
        server.bind(addresses[0])
    else:
        both = not one_host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        server = socket.create_server((_LOOPBACK if one_host else "", 0), family=family, dualstack_ipv6=both)
        names = [_LOOPBACK] if one_host else [_LOOPBACK, *_own_addresses({socket.AF_INET, family})]
        addresses = [[name, server.getsockname()[1]] for name in names]
    server.listen(ranks + 64)
    server.setblocking(False)
    return server, {"addresses": addresses, "key": os.urandom(32).hex()}


def _own_addresses(families: set[socket.AddressFamily]) -> list[str]:
    """Those that other hosts may reach, starting with the one that the host's name stands for."""
    found = sorted((x.family, x.address) for own in psutil.net_if_addrs().values() for x in own if x.family in families)
    usable = [address for _, address in found if not address.startswith(("127.", "169.254.", "::1", "fe80"))]
    with suppress(OSError):
        named = socket.gethostbyname(socket.gethostname())
        usable.sort(key=lambda address: address != named)
    return usable


def addresses_to_try(invitation: Message, is_on_judges_host: bool) -> list[Any]:
    """On another host, an address that it has too, such as that of Docker's bridge, comes last: it leads to that
    host itself, unless the two are containers that share a network."""
    if is_on_judges_host:
        return invitation["addresses"][:1]
    own = {_LOOPBACK, *(x.address for found in psutil.net_if_addrs().values() for x in found)}
    return sorted(invitation["addresses"], key=lambda address: address[0] in own)


def connect(invitation: Message, rank: int, host: str, is_on_judges_host: bool) -> Connection:
    deadline, problem = time.monotonic() + _ALL_ATTEMPTS_SECONDS, "no answer"
    for address in addresses_to_try(invitation, is_on_judges_host):
        try:
            link = Connection(_dial(address))
        except OSError as error:
            problem = error.strerror or str(error)
        else:
            link.send("hello", rank=rank, host=host)
            if share_key(link, invitation["key"], is_judge=False) and link.answer(_CONNECT_SECONDS):
                return link
            link.socket.close()
        if time.monotonic() > deadline:
            break
    raise ConnectionError(problem)


def _dial(address: Any) -> socket.socket:
    if not isinstance(address, str):
        return socket.create_connection(tuple(address), _CONNECT_SECONDS)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_CONNECT_SECONDS)
    connection.connect(address)
    return connection
