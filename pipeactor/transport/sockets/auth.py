"""Authentication: ipc sockets in a private folder, or CurveZMQ with keys from a token."""

from __future__ import annotations

import hashlib
import os
import secrets

import zmq
from zmq.utils import z85

from pipeactor.transport.codec.payload import MAX_FRAME_BYTES
from pipeactor.transport.sockets.addresses import join_address

_AUTH_TAG_BYTES = 16
_CURVE_OVERHEAD = 1024


class SocketAuth:
    """Binds and connects authenticated sockets: in `folder` if there is one, else on `host`.

    Over TCP even the public key is derived from the token and never sent, so libzmq refuses
    strangers by itself, while Python is busy too. Every header also begins with `auth_tag`, a
    second secret that is checked before anything is parsed.
    """

    def __init__(
        self,
        token: str,
        *,
        host: str = "127.0.0.1",
        folder: str | None = None,
        movable: bool = False,
    ) -> None:
        self.token = token
        self.host = host
        self.movable = movable
        """Whether `host` was only a guess, which the caller may correct."""
        self.folder = folder
        secret = token.encode(errors="surrogateescape")
        if folder is None:
            # People choose tokens, so make guessing from a recorded handshake slow.
            secret = hashlib.scrypt(secret, salt=b"pipeactor", n=1 << 14, r=8, p=1)
            self._secret_key = z85.encode(hashlib.sha256(b"curve" + secret).digest())
            self._public_key = zmq.curve_public(self._secret_key)
        # The salt stays as released, so that another version is told why it is refused.
        self.auth_tag = hashlib.sha256(b"badge" + secret).digest()[:_AUTH_TAG_BYTES]

    def listen(self, socket: zmq.Socket, port: int = 0) -> str:
        """Bind the socket, and return the address that others connect to."""
        self._configure(socket)
        if self.folder is not None:
            socket.bind(f"ipc://{os.path.join(self.folder, secrets.token_hex(6))}")
            return socket.get_string(zmq.LAST_ENDPOINT)
        socket.curve_server = True
        socket.curve_secretkey = self._secret_key
        socket.ipv6 = ":" in self.host
        try:
            socket.bind(f"tcp://{join_address(self.host, port or '*')}")
        except zmq.ZMQError as error:
            reason = "the port is already in use" if error.errno == zmq.EADDRINUSE else error
            where = join_address(self.host, port)
            raise OSError(error.errno, f"cannot listen on {where}: {reason}") from None
        return socket.get_string(zmq.LAST_ENDPOINT)

    def connect(self, socket: zmq.Socket, address: str) -> None:
        self._configure(socket)
        if self.folder is None:
            socket.curve_serverkey = self._public_key
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.ipv6 = "[" in address
        socket.connect(address)

    def _configure(self, socket: zmq.Socket) -> None:
        socket.linger = 0
        socket.maxmsgsize = MAX_FRAME_BYTES + _CURVE_OVERHEAD
        # A high-water mark would block or drop. Credits and max_in_flight bound the queues.
        socket.sndhwm = socket.rcvhwm = 0
