"""`package`, with the real uv and an index of stand-in wheels."""

import json
import subprocess
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.source import load_taskset
from rollout_farm.tasksets.verifiers.install import interpreter_for, release_for

CLASSIC = "def load_environment(): ..."


def wheel(folder, name, version, code="", requires=()):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", code)
        archive.writestr(f"{info}/METADATA", "\n".join([*lines, *(f"Requires-Dist: {each}" for each in requires)]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def index(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("index")
    for version in ("0.1.5", "0.1.5.post0", "0.1.11", "0.3.1", "0.4.0"):
        wheel(folder, "verifiers", version, f"print({version!r})", ["datasets"])
    for version in ("4.6", "5.0"):
        wheel(folder, "datasets", version, f"print({version!r})")
    (folder / "uv.toml").write_text(f"no-index = true\nfind-links = [{json.dumps(str(folder))}]\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(folder / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(folder / "uv"))
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(folder / "cache"))
    monkeypatch.delenv("UV_OFFLINE", raising=False)
    return folder


def installed(packages, folder):
    command = [interpreter_for(packages, "sums", folder), "-c", "import sums, verifiers, datasets"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize(
    ("requires", "release"),
    [
        (["datasets>=4", "verifiers>=0.1.11.dev0"], "verifiers==0.1.11.*"),
        (["verifiers[all] (<0.2,>=0.1.8.post2) ; python_version >= '3.11'"], "verifiers==0.1.8.*"),
        (["verifiers>=0.1.2.post1"], "verifiers==0.1.3.*"),
        (["verifiers~=0.2"], "verifiers==0.2.0.*"),
        (["verifiers", "verifiers-tools>=2", "verifiers>=0.3; extra == 'new'"], "verifiers<0.4"),
    ],
)
def test_the_release_is_the_least_that_the_package_names(requires, release):
    assert release_for(requires, is_classic=True) == release


@pytest.mark.parametrize("requires", [[], ["verifiers"], ["verifiers>=0.3.1"], ["verifiers[ta]==0.4.1.dev3"]])
def test_a_v1_package_that_allows_it_gets_the_release_that_the_bridge_drives(requires):
    assert release_for(requires, is_classic=False) == "verifiers>=0.4,<0.5"


@pytest.mark.parametrize("needed", ["==0.2.1", ">=0.2.1", "~=0.3.0", "<0.4", ">=0.5"])
def test_a_v1_package_that_needs_another_release_is_refused_by_name(needed):
    with pytest.raises(ConfigError, match=f"requires verifiers{needed}, and a v1 taskset runs here only under"):
        release_for([f"verifiers{needed}"], is_classic=False)


def test_a_v1_package_of_an_older_release_is_installed_only_if_the_config_names_ours(index):
    wheel(index, "sums", "1.0", "__all__ = []", ["verifiers>=0.2.1"])
    with pytest.raises(ConfigError, match=r"add 'verifiers>=0\.4,<0\.5' to `package`"):
        installed(["sums"], index)
    assert installed(["sums", "verifiers>=0.4,<0.5"], index) == ["0.4.0", "5.0"]


@pytest.mark.heavy
def test_a_package_gets_the_verifiers_that_it_was_written_for_unless_the_config_names_one(index):
    wheel(index, "sums", "1.0", CLASSIC, ["verifiers>=0.1.5"])
    wheel(index, "sums", "2.0", "__all__ = []", ["verifiers>=0.3"])
    assert installed(["sums==1.0"], index) == ["0.1.5.post0", "4.6"]
    assert installed(["sums==1.0", "datasets>=5"], index) == ["0.1.5.post0", "5.0"]
    assert installed(["sums==1.0", "verifiers==0.1.11"], index) == ["0.1.11", "5.0"]
    assert installed(["./sums-2.0-py3-none-any.whl"], index) == ["0.4.0", "5.0"]
    for each in index.glob("verifiers-*"):
        each.unlink()
    assert installed(["sums==1.0"], index) == ["0.1.5.post0", "4.6"]


def test_a_hub_id_installs_the_wheel_that_the_hub_names(index, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=index)) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("PRIME_API_BASE_URL", url := f"http://127.0.0.1:{hub.server_port}")
        made = wheel(index, "sums", "1.0", CLASSIC, ["verifiers==0.1.5"])
        (entry := index / "api/v1/environmentshub/ada/sums").mkdir(parents=True)
        (entry / "@latest").write_text(json.dumps({"data": {"wheel_url": f"{url}/{made.name}"}}))
        try:
            assert installed(["hub:ada/sums"], index) == ["0.1.5", "4.6"]
            with pytest.raises(ConfigError, match=r"the Environments Hub did not give 'ada/sums'.*404"):
                installed(["hub:ada/sums@9"], index)
        finally:
            hub.shutdown()


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"package": "./nowhere"}, "nowhere does not exist"),
        ({"package": "sums"}, "its `package` could not be installed:\n.*"),
        ({"package": "--index-url=x"}, "is no requirement"),
        ({"package": "sums", "python": "python"}, "not both"),
    ],
)
def test_a_package_that_cannot_be_installed_is_refused_with_the_cause(index, keys, said):
    with pytest.raises(ConfigError, match=said):
        next(load_taskset({"id": "verifiers", "env": "sums", **keys}, index, "tasksets.0").tasks())
