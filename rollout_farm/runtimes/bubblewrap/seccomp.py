"""The few system calls that a sandbox's commands are refused, as a seccomp filter.

- The kernel's key rings belong to no namespace, so the user's keys there would be the sandbox's too.
- `prlimit` on the first process could have the kernel kill it, which would look like a kill from outside.
"""

import errno
import struct

_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
_WITHOUT_X32_BIT = 0xBFFFFFFF
# x86-64, i386, AArch64 and ARM: the numbers of add_key (request_key and keyctl follow it) and of prlimit64.
_CALLS = {0xC000003E: (248, 302), 0x40000003: (286, 340), 0xC00000B7: (217, 261), 0x40000028: (309, 369)}


def _rules(architecture: int, add_key: int, prlimit: int) -> list[tuple[int, int, int, int]]:
    """BPF instructions: an operation, how many to skip if it is true and if it is false, and a value."""
    return [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 0, 9, architecture),
        (_LOAD, 0, 0, _NUMBER),
        (_AND, 0, 0, _WITHOUT_X32_BIT),
        (_IF_AT_LEAST, 0, 1, add_key),
        (_IF_ABOVE, 0, 4, add_key + 2),
        (_IF_EQUAL, 0, 2, prlimit),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_EQUAL, 1, 0, 1),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _REFUSE),
    ]


_ALL = [rule for architecture, calls in _CALLS.items() for rule in _rules(architecture, *calls)]
RULES = b"".join(struct.pack("HBBI", *rule) for rule in [*_ALL, (_RETURN, 0, 0, _ALLOW)])
