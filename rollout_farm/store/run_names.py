"""Short names for runs that are shown together."""

from collections.abc import Sequence


def distinct_names(uris: Sequence[str]) -> list[str]:
    """For each folder, the shortest end of its path that no other has: `base/out` and `tuned/out`."""
    paths = [tuple(uri.rstrip("/").split("/")) for uri in uris]

    def name(path: tuple[str, ...]) -> str:
        ends = (path[-length:] for length in range(1, len(path)))
        return "/".join(next((end for end in ends if all(o == path or o[-len(end) :] != end for o in paths)), path))

    return [name(path) for path in paths]
