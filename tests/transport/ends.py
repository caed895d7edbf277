"""One end of a real channel, which keeps what it receives."""

import jax

from pipeactor.transport.codec import payload
from pipeactor.transport.records import Data
from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.sockets.channel import SocketChannel

AUTH = SocketAuth("a secret")


class End:
    def __init__(self, rank):
        self.messages, self.losses = [], []
        self.channel = SocketChannel(
            AUTH, (), rank, self.messages.append, lambda *x: self.losses.append(x)
        )
        self.channel.bulk.device = jax.devices()[0]
        self.channel.heartbeat_timeout = self.channel.bulk.patience = 1.0

    def send(self, to, tree):
        self.channel.send(to, Data(0, 0), payload.pack_tree(tree, self.channel.bulk.device))

    def trees(self):
        return [payload.unpack_tree(m.payload, self.channel.bulk.device) for m in self.messages]
