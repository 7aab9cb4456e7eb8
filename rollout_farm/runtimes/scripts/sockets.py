"""sockets.py MAILBOX [PROCESS]: makes TCP sockets, and sends them to the Unix datagram socket at the path MAILBOX.

They belong to this program's network, or to that of the process whose /proc folder is open as descriptor PROCESS,
and they stay in it whoever holds them.
"""

import _socket
import ctypes
import os
import sys

COUNT = 4


def main(mailbox: str, process: int | None) -> None:
    sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    sender.connect(mailbox)
    if process is not None:
        libc = ctypes.CDLL(None, use_errno=True)
        user, network = (os.open(f"ns/{kind}", os.O_RDONLY, dir_fd=process) for kind in ("user", "net"))
        libc.setns(user, 0)  # Fails where the user namespace is ours already.
        if libc.setns(network, 0):
            sys.exit(f"cannot enter the sandbox's network: {os.strerror(ctypes.get_errno())}")
    sockets = [_socket.socket() for _ in range(COUNT)]
    descriptors = bytes((ctypes.c_int * COUNT)(*(made.fileno() for made in sockets)))
    sender.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None)
