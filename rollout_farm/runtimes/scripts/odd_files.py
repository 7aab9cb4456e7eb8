"""odd_files.py ROOT SINCE: prints, as JSON, a file under ROOT that an image's layer cannot hold as it is, or null.

It looks at one file system, and only at the files that have changed since the time SINCE.
"""

import json
import os
import stat
import sys
from pathlib import Path

_KEPT_ATTRIBUTES = ("security.capability", "security.selinux", "trusted.overlay.", "user.overlay.")


def odd_file(root: str, since: float) -> str | None:
    top, folders = Path(root).stat(), [root]
    if top.st_ctime >= since and _is_odd(f"{root}/", top.st_mode):
        return "/"
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    if status.st_dev != top.st_dev:
                        continue
                    folders.append(entry.path)
                if status.st_ctime >= since and _is_odd(entry.path, status.st_mode):
                    return entry.path.removeprefix(root)
    return None


def _is_odd(path: str, mode: int) -> bool:
    if stat.S_ISSOCK(mode) or path.rpartition("/")[2].startswith(".wh."):
        return True
    return not all(name.startswith(_KEPT_ATTRIBUTES) for name in os.listxattr(path, follow_symlinks=False))


if __name__ == "__main__":
    print(json.dumps(odd_file(sys.argv[1], float(sys.argv[2]))))
