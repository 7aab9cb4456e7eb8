"""Reads `org/name` data sets from Harbor's hub, which is a Supabase project, with the requests that Harbor makes."""

import itertools
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import xxhash
from filelock import FileLock

from rollout_farm.errors import ConfigError, describe
from rollout_farm.settings import cache_folder

if TYPE_CHECKING:
    import httpx

# Harbor's own defaults. The key is no secret: it names the project, and gives an anonymous reader's rights.
_URL, _PUBLIC_KEY = "https://ofhuhcpkvzjlejydnvyd.supabase.co", "sb_publishable_Z-vuQbpvpG-PStjbh4yE0Q_e-d3MTIH"
_PAGE = 1000
_MAX_BYTES = 16 << 30
_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)/([A-Za-z0-9][\w.-]*)(?:@(.*))?")
_PACKAGE = "package:package_id!inner(*,org:org_id!inner(name))"
_TASKS = "task_version_id,task_version:task_version_id(content_hash,package:package_id(name,org:org_id(name)))"
PRIVATE = "if it is private, set HARBOR_API_KEY on every node"


def list_dataset(dataset: str) -> dict[str, str | None]:
    """Each task's `org/name`, with its `org/name@sha256:...`. One that we may not see has the hub's id, and None."""
    org, name, ref = _parse(dataset)
    query = {"package.name": f"eq.{name}", "package.type": "eq.dataset", "package.org.name": f"eq.{org}", "limit": "1"}
    if is_tag := not (ref.isdecimal() or ref.startswith("sha256:")):
        query |= {"select": f"dataset_version:dataset_version_id(*),{_PACKAGE}", "tag": f"eq.{ref}"}
    else:
        column = "revision" if ref.isdecimal() else "content_hash"
        query |= {"select": f"*,{_PACKAGE}", column: f"eq.{ref.removeprefix('sha256:')}"}
    tasks: dict[str, str | None] = {}
    with _connect(dataset) as hub:
        if not (found := _json(hub.get(f"rest/v1/dataset_version{'_tag' if is_tag else ''}", params=query))):
            raise ConfigError(f"Harbor's hub has no data set {org}/{name}@{ref}; {PRIVATE}")
        version = found[0]["dataset_version"] if is_tag else found[0]
        query = {"select": _TASKS, "dataset_version_id": f"eq.{version['id']}", "order": "task_version_id.asc"}
        for offset in itertools.count(0, _PAGE):
            rows = _json(hub.get("rest/v1/dataset_version_task", params={**query, "offset": offset, "limit": _PAGE}))
            for row in rows:
                if task := row["task_version"]:
                    full_name = f"{task['package']['org']['name']}/{task['package']['name']}"
                    if full_name in tasks:
                        raise ConfigError(f"{dataset} holds two versions of the task {full_name}")
                    tasks[full_name] = f"{full_name}@sha256:{task['content_hash']}"
                else:
                    tasks[str(row["task_version_id"])] = None
            if len(rows) < _PAGE:
                break
    return dict(sorted(tasks.items()))


def download(package: str) -> Path:
    """This node's copy of `org/name@sha256:...`."""
    folder = cache_folder("harbor") / f"hub-{xxhash.xxh3_128_hexdigest(package.encode())}"
    with FileLock(folder.with_suffix(".lock")):
        if folder.is_dir():
            return folder
        arguments = dict(zip(("p_org", "p_name", "p_ref"), _parse(package), strict=True))
        with _connect(package) as hub, tempfile.TemporaryFile() as archive:
            if not (version := _json(hub.post("rest/v1/rpc/resolve_task_version", json=arguments))):
                raise ConfigError(f"Harbor's hub has no task {package}; {PRIVATE}")
            with hub.stream("GET", f"storage/v1/object/packages/{quote(version['archive_path'])}") as response:
                for chunk in response.raise_for_status().iter_bytes():
                    if archive.write(chunk) and archive.tell() > _MAX_BYTES:
                        raise ConfigError(f"{package} is larger than {_MAX_BYTES} bytes")
            archive.seek(0)
            shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
            with tarfile.open(fileobj=archive, mode="r:gz") as tar:
                if sum(entry.size for entry in tar) > _MAX_BYTES:
                    raise ConfigError(f"{package} holds more than {_MAX_BYTES} bytes")
                tar.extractall(partial, filter="data")
        return partial.rename(folder)


def _parse(reference: str) -> tuple[str, str, str]:
    if not (match := _NAME.fullmatch(reference)):
        raise ConfigError(f"{reference!r} should be org/name, or org/name@ and a tag, a revision or sha256:DIGEST")
    return match[1], match[2], match[3] or "latest"


@contextmanager
def _connect(wanted: str) -> Iterator["httpx.Client"]:
    import httpx

    url, key = (
        os.environ.get("HARBOR_SUPABASE_URL", _URL),
        os.environ.get("HARBOR_SUPABASE_PUBLISHABLE_KEY", _PUBLIC_KEY),
    )
    try:
        with httpx.Client(base_url=url, headers={"apikey": key, "Authorization": f"Bearer {key}"}, timeout=120) as hub:
            if own_key := os.environ.get("HARBOR_API_KEY"):
                if not url.startswith("https://") and urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"):
                    raise ConfigError(f"HARBOR_API_KEY is sent only over https, and HARBOR_SUPABASE_URL is {url}")
                del hub.headers["Authorization"]
                answer = hub.post("functions/v1/api-key-exchange", json={"api_key": own_key})
                if answer.status_code in (401, 403):
                    raise ConfigError("Harbor's hub does not accept HARBOR_API_KEY; renew it, or unset it")
                hub.headers["Authorization"] = f"Bearer {_json(answer)['access_token']}"
            hub.follow_redirects = True
            yield hub
    except (httpx.HTTPError, httpx.InvalidURL, tarfile.TarError, EOFError, ValueError, LookupError, TypeError) as error:
        reason = describe(error).splitlines()[0]
        raise ConfigError(
            f"{wanted} could not be read from Harbor's hub ({reason:.300}); try again, or set `path` to a copy"
        ) from None


def _json(response: "httpx.Response") -> Any:
    return response.raise_for_status().json()
