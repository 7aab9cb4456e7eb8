"""enter.py LIFELINE PROCESS USER PROGRAM [ARGUMENT ...]: runs a program in a bubblewrap sandbox.

PROCESS is the open /proc folder of the sandbox's first process. `nsenter` would not do: it runs the image's own
program before any privilege is dropped. Nothing may be imported once we are inside, since it would come from the image.
"""

import ctypes
import os
import sys

PR_SET_DUMPABLE, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 4, 24, 38
REMOUNT_READ_ONLY = 32 | 4096 | 2 | 1  # MS_REMOUNT, MS_BIND, MS_NOSUID, MS_RDONLY
SIGPIPE, SIGXFSZ = 13, 25
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, NET_BIND_SERVICE, AUDIT_WRITE: fewer than Docker gives.
CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 10, 29)

libc = ctypes.CDLL(None, use_errno=True)


def main(lifeline: int, process: int, user: str, argv: list[str]) -> None:
    root = os.geteuid() == 0
    kinds = ["net", "ipc", "uts", "pid", "mnt"] if root else ["user", "net", "ipc", "uts", "pid", "mnt"]
    namespaces = [os.open(f"ns/{kind}", os.O_RDONLY, dir_fd=process) for kind in kinds]
    for namespace in namespaces:
        check(libc.setns(namespace, 0))
    for descriptor in (process, *namespaces):
        os.close(descriptor)
    check(libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0))
    if root:
        # These are the node's own device files, which the sandbox's root could otherwise chmod.
        for device in (b"null", b"zero", b"full", b"random", b"urandom", b"tty"):
            libc.mount(None, b"/dev/" + device, None, REMOUNT_READ_ONLY, None)
    if os.fork():
        os.closerange(0, 3)
        os.wait()
        os._exit(0)
    os.close(lifeline)
    os.setsid()
    drop_capabilities()
    uid, gid, groups, home = look_up(user)
    if root:
        os.setgroups(groups)
    elif uid or gid:
        raise OSError(f"without root on the node, a bubblewrap sandbox has no user but root, so no {user!r}")
    os.setgid(gid)
    os.setuid(uid)
    for ignored_by_python in (SIGPIPE, SIGXFSZ):
        libc.signal(ignored_by_python, None)
    os.execve(argv[0], argv, {"HOME": home})


def drop_capabilities() -> None:
    for capability in range(64):
        if capability not in CAPABILITIES and libc.prctl(PR_CAPBSET_DROP, capability, 0, 0, 0):
            check(-(ctypes.get_errno() != 22))  # EINVAL: beyond this kernel's last.
    mask = sum(1 << capability for capability in CAPABILITIES)
    check(libc.capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(mask, mask, 0, 0, 0, 0)))
    check(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))


def look_up(user: str) -> tuple[int, int, list[int], str]:
    """`USER[:GROUP]`, by name or number, as Docker reads it."""
    name, _, group = user.partition(":")
    accounts, groups = table("/etc/passwd", 6), table("/etc/group", 4)
    account = next((row for row in accounts if name in (row[0], row[2])), None)
    if account is None and name != "root" and not name.isdecimal():
        raise OSError(f"the image has no user {name!r}")
    login, _, uid, gid, _, home = account or ["", "", name.replace("root", "0"), "0", "", "/"]
    gid = next((row[2] for row in groups if row[0] == group), group) or gid
    return int(uid), int(gid), [int(row[2]) for row in groups if login and login in row[3].split(",")], home


def table(path: str, columns: int) -> list[list[str]]:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            rows = [line.split(":") for line in file.read(1 << 20).decode(errors="replace").splitlines()]
    except OSError:
        return []
    return [row[:columns] for row in rows if len(row) >= columns]


def check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:])
    except Exception as error:
        os.write(2, f"{error}\n".encode())
        os._exit(126)
