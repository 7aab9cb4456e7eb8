"""Archives from a sandbox, and the layers of an image, stay inside their folder."""

import random

import pytest

from rollout_farm.runtimes.archives import unpack
from rollout_farm.runtimes.bubblewrap.layers import unpack_image
from tests.runtimes.registry import archive, write_oci_archive


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_download_writes_nothing_outside_its_destination(tmp_path):
    (tmp_path / "secret").write_bytes(b"secret")
    entries = {
        "top/../escaped": b"x",
        f"{tmp_path}/absolute": b"x",
        "top/up": "..",
        "top/up/through": b"kept",
        "top/folder/file": b"kept",
        "top/folder/self": "..",
        "top/chain": "folder/self/../secret",
    }
    unpack(archive(entries), tmp_path / "out", 100)
    assert files(tmp_path) == {"secret": b"secret", "out/up/through": b"kept", "out/folder/file": b"kept"}


def test_a_broken_download_is_an_error(tmp_path):
    cut = archive({"top/file": bytes(5000)})
    cut.truncate(2000)
    with pytest.raises(OSError, match="broken"):
        unpack(cut, tmp_path / "out", 10_000)


def test_layers_apply_in_order_and_their_links_lead_into_the_root(tmp_path):
    lower = {"gone": b"1", "kept": b"1", "changed": b"1", "folder/old": b"1", "link": str(tmp_path), "up": "../../.."}
    upper = {".wh.gone": b"", "changed": b"2", "folder/new": b"2", "folder/.wh..wh..opq": b""}
    upper |= {"link/one": b"2", "up/two": b"2", "../three": b"2"}
    (tmp_path / "node").mkdir()
    write_oci_archive(tmp_path / "node/image.tar", [lower, upper], {"User": "agent"})
    assert unpack_image(tmp_path / "node/image.tar", tmp_path / "node/root") == {"User": "agent"}
    new = ["changed", "folder/new", f"{tmp_path}/one".lstrip("/"), "two", "three"]
    assert files(tmp_path / "node/root") == {"kept": b"1"} | dict.fromkeys(new, b"2")
    assert [path.name for path in tmp_path.iterdir()] == ["node"]


def test_images_share_the_files_of_a_large_layer_and_neither_changes_the_other_s(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout_farm.runtimes.bubblewrap.layers.LARGE_LAYER", 10_000)
    base = {"usr/large": random.randbytes(20_000), "usr/changed": b"0", "usr/gone": b"0", "etc/crontab": b"0"}
    (bases := tmp_path / "bases").mkdir()
    for name, layer in {"a": {"usr/changed": b"a"}, "b": {"usr/.wh.gone": b""}, "c": {"new": b"c"}}.items():
        (tmp_path / name).mkdir()
        write_oci_archive(tmp_path / "image.tar", [base, layer], {})
        unpack_image(tmp_path / "image.tar", tmp_path / name / "root", bases)
    assert files(tmp_path / "a/root") == base | {"usr/changed": b"a"}
    assert files(tmp_path / "b/root").keys() == base.keys() - {"usr/gone"}
    assert files(tmp_path / "c/root") == base | {"new": b"c"}
    assert [(tmp_path / "c/root" / name).stat().st_nlink for name in ("usr/large", "etc/crontab")] == [4, 1]
