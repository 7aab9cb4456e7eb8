"""Finds an earlier text that is much like a new one. MinHash proposes, and the exact Jaccard index decides."""

import re
import unicodedata
from collections import Counter, defaultdict, deque

import numpy as np
from numpy.typing import NDArray

_SHINGLE = 5
_BANDS, _ROWS = 32, 4
_BUCKET = 64
_COMPARED = 16
_MIXERS = np.random.default_rng(0).integers(2**63, size=_BANDS * _ROWS + _SHINGLE, dtype=np.uint64) * 2 + 1

Shingles = NDArray[np.uint32]


def plain(text: str) -> str:
    """The text without differences of case, spacing and Unicode form."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFKC", text).casefold()).strip()


class NearDuplicates:
    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._shingles: dict[str, Shingles] = {}
        self._buckets: defaultdict[bytes, deque[str]] = defaultdict(lambda: deque(maxlen=_BUCKET))

    def match_or_add(self, id: str, text: str) -> tuple[str, float] | None:
        """An earlier text's id and how alike the two are. If there is none, this text is remembered."""
        shingles = _shingles(text)
        bands = _bands(shingles)
        votes = Counter(other for band in bands for other in self._buckets.get(band, ()))
        for other, _ in votes.most_common(_COMPARED):
            theirs = self._shingles[other]
            shared = len(np.intersect1d(shingles, theirs, assume_unique=True))
            if (index := shared / (len(shingles) + len(theirs) - shared)) >= self._threshold:
                return other, index
        self._shingles[id] = shingles
        for band in bands:
            self._buckets[band].append(id)
        return None


def _shingles(text: str) -> Shingles:
    """Shingles are runs of characters and not of words, as some scripts have no spaces."""
    points = np.frombuffer(text.ljust(_SHINGLE).encode("utf-32-le", "replace"), np.uint32).astype(np.uint64)
    hashes = np.lib.stride_tricks.sliding_window_view(points, _SHINGLE) @ _MIXERS[:_SHINGLE]
    return np.unique((hashes >> np.uint64(32)).astype(np.uint32))


def _bands(shingles: Shingles) -> list[bytes]:
    chunks = np.array_split(shingles.astype(np.uint64), len(shingles) // 4096 + 1)
    least = np.min([np.outer(chunk, _MIXERS[_SHINGLE:]).min(axis=0) for chunk in chunks], axis=0)
    return [band.tobytes() for band in least.reshape(_BANDS, _ROWS)]
