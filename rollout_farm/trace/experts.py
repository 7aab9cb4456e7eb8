"""The experts that a model routed tokens to. They outweigh all the rest of a trace, so they are kept packed."""

from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from numpy.typing import NDArray


class _Experts(msgspec.Struct, frozen=True, tag=True):
    start: int
    layers: int
    top_k: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        import numpy as np

        return self.layers * self.top_k * np.dtype(self.dtype).itemsize


class RoutedExperts(_Experts, frozen=True):
    """Rows of (layers, top_k) expert ids for the prompt positions from `start` on, in C order."""

    data: bytes

    @property
    def rows(self) -> int:
        return len(self.data) // self.row_bytes

    def array(self) -> "NDArray[Any]":
        import numpy as np

        return np.frombuffer(self.data, self.dtype).reshape(-1, self.layers, self.top_k)

    def pack(self) -> "PackedExperts":
        return PackedExperts(self.start, self.layers, self.top_k, self.dtype, self.rows, pack(self.array()))


class Parked(msgspec.Struct, frozen=True):
    """A file of the run that holds packed experts until their trace is stored."""

    file: str
    size: int
    checksum: int


class PackedExperts(_Experts, frozen=True):
    """The same rows, as `pack` gives them. They are `Parked` only in a proxy and its log."""

    rows: int
    packed: bytes | Parked

    @property
    def data(self) -> bytes:
        return self.array().tobytes()

    def array(self) -> "NDArray[Any]":
        assert not isinstance(self.packed, Parked)
        return unpack(self.packed, (self.rows, self.layers, self.top_k), self.dtype)


def pack(experts: "NDArray[Any]") -> bytes:
    """From the shape (tokens, layers, top_k) to zstd of the shape (layers, tokens, top_k).

    Each layer has its own favourites, so each is a frame with its own code. Mixed, they would look evenly spread.
    """
    import numpy as np
    import pyarrow as pa

    codec, by_layer = pa.Codec("zstd"), _swapped(np.ascontiguousarray(experts))
    return b"".join([codec.compress(layer) for layer in by_layer])


def unpack(packed: Any, shape: tuple[int, int, int], dtype: str) -> "NDArray[Any]":
    import numpy as np
    import pyarrow as pa

    rows, layers, top_k = shape
    data = pa.decompress(packed, rows * layers * top_k * np.dtype(dtype).itemsize, "zstd", asbytes=True)
    return _swapped(np.frombuffer(data, dtype).reshape(layers, rows, top_k))


def _swapped(experts: "NDArray[Any]") -> "NDArray[Any]":
    """With the first two axes exchanged. numpy moves a token's choices many times faster as one item."""
    return experts.view(f"V{experts.shape[2] * experts.itemsize}").swapaxes(0, 1).copy().view(experts.dtype)
