"""fork_server.py SOCKET: starts bubblewrap sandboxes and forks into them, far quicker than starting Python each time.

A request is one packet on SOCKET, with the name of a function below and its arguments. Its first descriptor is the open
/proc folder of the sandbox's first process, or for `launch` the file in which bwrap names that process. The second is
a lifeline that closes when the request is done. `launch` and `run` have the three standard streams as further
descriptors. `pack` has an archive as its last, and `launch` may have. All but `run` answer on the lifeline,
which is then a socket.

`nsenter` would not do: it runs the image's own program before any privilege is dropped. Nothing may be imported once we
are inside, since it would come from the image.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import marshal
import os
import resource
import sys

PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 4, 22, 24, 38
SECCOMP_MODE_FILTER = 2
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
RECURSIVE_SLAVE = 16384 | 1 << 19  # MS_REC, MS_SLAVE
REMOUNT_READ_ONLY = 32 | 4096 | 2 | 1  # MS_REMOUNT, MS_BIND, MS_NOSUID, MS_RDONLY
REMOUNT_WITH_SETUID = 32 | 4096 | 4  # MS_REMOUNT, MS_BIND, MS_NODEV
SIGPIPE, SIGXFSZ = 13, 25
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, NET_RAW, SYS_CHROOT and
# AUDIT_WRITE. Docker adds MKNOD and SETFCAP, made safe by a device cgroup and by forbidding user namespaces.
CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29)
# The limit on processes stays, as do the priority and the OOM score: with no limits set, they protect the node.
SOFT_LIMITS = {
    **dict.fromkeys((resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE), -1),
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_NOFILE: 1 << 20,
    resource.RLIMIT_STACK: 8 << 20,
}
SOCKETS = 4
MOST_BYTES, MOST_DESCRIPTORS = 1 << 18, 6
# An overlay keeps deletions in device files and extended attributes.
TAR = ("tar", "--format=posix", "--numeric-owner", "--xattrs", "--xattrs-include=*", "--warning=no-timestamp", "-f-")

libc = ctypes.CDLL(None, use_errno=True)


def main(requests: _socket.socket) -> None:
    reset_inherited_state()
    _signal.signal(_signal.SIGCHLD, lambda *_: reap(os.WNOHANG))
    while True:
        request, rights, _, _ = requests.recvmsg(MOST_BYTES, _socket.CMSG_LEN(4 * MOST_DESCRIPTORS))
        if not request:
            return reap(0)
        descriptors = [descriptor for _, _, data in rights for descriptor in memoryview(data).cast("i")]
        try:
            if not os.fork():
                requests.close()
                serve(request, descriptors)
        except OSError as error:
            write_error(error, descriptors[-1])
        for descriptor in descriptors:
            os.close(descriptor)


def reset_inherited_state() -> None:
    """Start as a container does, whatever started the worker: Ray blocks SIGINT, and nohup ignores SIGHUP."""
    for number in _signal.valid_signals() - {SIGPIPE, SIGXFSZ}:
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    os.umask(0o022)
    for kind, soft in SOFT_LIMITS.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (min((limit for limit in (soft, hard) if limit >= 0), default=-1), hard))


def reap(options: int) -> None:
    try:
        while os.waitpid(-1, options)[0]:
            pass
    except ChildProcessError:
        pass


def write_error(error: Exception, descriptor: int) -> None:
    write_quietly(f"{error}\n".encode(errors="replace")[:2000], descriptor)


def write_quietly(message: bytes, descriptor: int) -> None:
    try:  # noqa: SIM105
        os.write(descriptor, message)
    except OSError:
        pass


def serve(request: bytes, descriptors: list[int]) -> None:
    """Handle one request in a forked child, which holds no other request's descriptors, and exit."""
    process, lifeline, *rest = descriptors
    streams, archives = (rest[:3], rest[3:]) if len(rest) >= 3 else ([], rest)
    try:
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        name, *arguments = marshal.loads(request)
        functions = {"launch": launch, "run": run, "prepare": prepare, "send_sockets": send_sockets, "pack": pack}
        functions[name](process, lifeline, *arguments, *archives)  # type: ignore[operator]
    except Exception as error:
        write_error(error, 2 if streams else lifeline)
    finally:
        os._exit(0)


def launch(info: int, lifeline: int, scratch: tuple[object, ...], argv: list[str], archive: int | None = None) -> None:
    """Stays as bwrap's parent until the lifeline closes, or bwrap ends: it then writes bwrap's exit code there."""

    def report(*_: object) -> None:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:  # And not merely stopped.
            write_quietly(b"%d" % os.waitstatus_to_exitcode(status), lifeline)
            os._exit(0)

    unshare_mounts()
    make_scratch(archive, *scratch)  # type: ignore[arg-type]
    os.set_inheritable(lifeline, False)
    _signal.signal(_signal.SIGCHLD, report)
    argv = [argv[0], "--info-fd", str(info), *argv[1:]]
    bwrap = os.posix_spawn(argv[0], argv, {}, setsid=True, setsigdef=(SIGPIPE, SIGXFSZ))
    os.closerange(0, 3)
    try:
        os.read(lifeline, 1)
    finally:
        os.kill(bwrap, _signal.SIGKILL)
        while True:
            libc.sleep(1)  # Until `report`.


def unshare_mounts() -> None:
    """Root makes no user namespace, and so keeps all of the image's users."""
    uid, gid = os.geteuid(), os.getegid()
    check(libc.unshare(CLONE_NEWNS | (CLONE_NEWUSER if uid else 0)), "cannot make a namespace")
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1")) if uid else ():
        with open(f"/proc/self/{name}", "wb") as file:  # noqa: PTH123
            file.write(text.encode())
    check(libc.mount(None, b"/", None, RECURSIVE_SLAVE, None), "cannot mount")


def make_scratch(
    archive: int | None,
    path: str,
    options: str,
    folders: dict[str, int],
    files: dict[str, str],
    overlays: dict[str, str],
) -> None:
    """See `bubblewrap/layout.py`. bwrap's own overlays have no limit on their size, and take its version 0.11."""
    check(libc.mount(b"tmpfs", os.fsencode(path), b"tmpfs", 0, options.encode()), "cannot mount a tmpfs")
    os.chdir(path)
    for name, mode in folders.items():
        os.mkdir(name)  # noqa: PTH102
        os.chmod(name, mode)  # noqa: PTH101
    for name, text in files.items():
        with open(name, "wb") as file:  # noqa: PTH123
            file.write(text.encode())
    if archive is not None:
        run_tar(["--extract", "--same-owner", "--same-permissions"], archive, 0)
    for name, source in overlays.items():
        for suffix in ("", ".upper", ".work"):
            os.makedirs(name + suffix, exist_ok=True)  # noqa: PTH103
        lower = os.open(source, os.O_PATH)  # Its name may have a comma.
        layers = f"lowerdir=/proc/self/fd/{lower},upperdir={name}.upper,workdir={name}.work,userxattr"
        check(libc.mount(b"overlay", name.encode(), b"overlay", 0, layers.encode()), f"cannot overlay {source}")


def pack(bwrap: int, lifeline: int, scratch: str, names: list[str], archive: int) -> None:
    """bwrap's own process is outside the sandbox, and sees the scratch."""
    os.fchdir(os.open(f"root{scratch}", os.O_RDONLY, dir_fd=bwrap))
    enter(bwrap, [])
    run_tar(["--create", "--sparse", *names], archive, 1)
    os.write(lifeline, b".")


def run_tar(arguments: list[str], archive: int, stream: int) -> None:
    """The node's GNU tar. What it cannot keep, such as a socket, it only warns of, so a warning is an error."""
    with open(os.memfd_create("tar"), "rb") as said:  # noqa: PTH123
        streams = [(os.POSIX_SPAWN_DUP2, archive, stream), (os.POSIX_SPAWN_DUP2, said.fileno(), 2)]
        status = os.waitpid(os.posix_spawnp("tar", [*TAR, *arguments], {}, file_actions=streams), 0)[1]
        os.close(archive)
        if (message := os.pread(said.fileno(), 500, 0)) or status:
            raise OSError(message.decode(errors="replace").strip() or "tar was killed")


def enter(process: int, kinds: list[str]) -> None:
    root = os.geteuid() == 0
    kinds = kinds if root else ["user", *kinds]
    namespaces = [os.open(f"ns/{kind}", os.O_RDONLY, dir_fd=process) for kind in kinds]
    for namespace in namespaces:
        check(libc.setns(namespace, 0))
    for descriptor in (process, *namespaces):
        os.close(descriptor)
    check(libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0))
    if root and "mnt" in kinds:
        # These are the node's own device files, which the sandbox's root could otherwise chmod.
        for device in (b"null", b"zero", b"full", b"random", b"urandom", b"tty"):
            libc.mount(None, b"/dev/" + device, None, REMOUNT_READ_ONLY, None)


def send_sockets(process: int, lifeline: int) -> None:
    """Send new sockets, which stay in the sandbox's network whoever holds them."""
    enter(process, ["net"])
    # As under Docker, every user may listen on every port.
    try:  # noqa: SIM105
        write_quietly(b"0", os.open("/proc/sys/net/ipv4/ip_unprivileged_port_start", os.O_WRONLY))
    except OSError:
        pass
    sockets = [_socket.socket() for _ in range(SOCKETS)]
    descriptors = b"".join(made.fileno().to_bytes(4, sys.byteorder) for made in sockets)
    _socket.socket(fileno=lifeline).sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])


def prepare(process: int, lifeline: int, workdir: str, parents: list[str]) -> None:
    """For a sandbox whose user is root: make its workdir, and let every user walk through `parents`."""
    # From outside the sandbox's pid namespace /proc/self leads nowhere, so no link can reach our descriptors.
    enter(process, ["mnt"])
    drop_capabilities()
    os.makedirs(workdir, exist_ok=True)  # noqa: PTH103
    for parent in parents:
        try:  # noqa: SIM105
            os.chmod(parent, os.stat(parent).st_mode | 0o111)  # noqa: PTH101, PTH116
        except OSError:
            pass
    os.write(lifeline, b".")


def run(
    process: int, lifeline: int, user: str, argv: list[str], rules: bytes, cgroups: list[str], setuid: bool
) -> None:
    root = os.geteuid() == 0
    memberships = [os.open(path, os.O_WRONLY) for path in cgroups]
    enter(process, ["net", "ipc", "uts", "pid", "mnt"])
    if os.fork():
        os.closerange(0, 3)
        os.wait()
        return
    for membership in memberships:
        os.write(membership, b"0")
        os.close(membership)
    os.close(lifeline)
    os.setsid()
    # A setuid program gains no more than the sandbox's root has. What is mounted from the node stays nosuid.
    if root and setuid:
        check(libc.mount(None, b"/", None, REMOUNT_WITH_SETUID, None), "cannot allow setuid programs")
    else:
        check(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    program = (ctypes.c_size_t * 2)(len(rules) // 8, ctypes.cast(rules, ctypes.c_void_p).value or 0)  # type: ignore[arg-type]
    check(libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0), "cannot filter system calls")
    drop_capabilities()
    uid, gid, groups, home = look_up_user(user)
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
    header, held = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    check(libc.capget(header, held))
    mask = held[1] & sum(1 << capability for capability in CAPABILITIES)  # A worker in a container may lack some.
    check(libc.capset(header, (ctypes.c_uint32 * 6)(mask, mask, 0, 0, 0, 0)))


def look_up_user(user: str) -> tuple[int, int, list[int], str]:
    """`USER[:GROUP]`, by name or number, as Docker reads it."""
    name, _, group = user.partition(":")
    accounts, groups = read_table("/etc/passwd", 6), read_table("/etc/group", 4)
    account = next((row for row in accounts if name in (row[0], row[2])), None)
    if account is None and name != "root" and not name.isdecimal():
        raise OSError(f"the image has no user {name!r}")
    login, _, uid, gid, _, home = account or ["", "", name.replace("root", "0"), "0", "", "/"]
    gid = next((row[2] for row in groups if row[0] == group), group) or gid
    return int(uid), int(gid), [int(row[2]) for row in groups if login and login in row[3].split(",")], home


def read_table(path: str, columns: int) -> list[list[str]]:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            rows = [line.split(":") for line in file.read(1 << 20).decode(errors="replace").splitlines()]
    except OSError:
        return []
    return [row[:columns] for row in rows if len(row) >= columns]


def check(result: int, problem: str = "cannot enter the sandbox") -> None:
    if result:
        raise OSError(f"{problem}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    main(_socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
