"""Identifies the connection that a request came on, and tells if it is still open."""

import socket
import struct
from typing import Any, NamedTuple

Address = tuple[Any, ...]  # An address begins with the host and the port.

# These values come from Linux's sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _ESTABLISHED = 4, 20, 1, 1
_QUERY = struct.Struct("=IHH8xBB6x2s2s16s16s4xq")
_ANY_COOKIE = -1


class Peer(NamedTuple):
    """Holds the addresses of both ends of a connection, as an ASGI scope gives them."""

    client: Address | None = None
    server: Address | None = None

    def is_connected(self) -> bool:
        """Asks the kernel, because ASGI tells an app nothing between one request and the next.

        It is also false if this is not a TCP connection of this machine, as behind Ray's proxy.
        """
        if not (self.client and self.server):
            return False
        family = socket.AF_INET6 if ":" in self.server[0] else socket.AF_INET
        head = _QUERY.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, family, socket.IPPROTO_TCP
        try:
            hosts = [socket.inet_pton(family, host) for host, *_ in (self.server, self.client)]
            ports = [int(port).to_bytes(2) for _, port, *_ in (self.server, self.client)]
            with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
                kernel.send(_QUERY.pack(*head, *ports, *hosts, _ANY_COOKIE))
                reply = kernel.recv(4096, socket.MSG_DONTWAIT)
        except OSError:
            return False
        return struct.unpack_from("=4xH11xB", reply) == (_SOCK_DIAG_BY_FAMILY, _ESTABLISHED)
