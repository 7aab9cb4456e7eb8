"""A build is under the set-up policy. The engines have loopback alone, so only the gateway leads out."""

import hashlib
import re
import uuid

import pytest

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.runtimes.bubblewrap import Bubblewrap
from rollout_farm.runtimes.docker import Docker
from rollout_farm.runtimes.docker.buildkit import architecture
from rollout_farm.runtimes.docker.dockerfile import Dockerfile, may_download
from rollout_farm.runtimes.docker.images import Build
from rollout_farm.runtimes.spec import Network, SandboxSpec
from tests.runtimes.sandboxing import containers, engine, opened, server

heavy = pytest.mark.heavy
NONE = Network(mode="none")


def recipe(folder, *lines):
    folder.mkdir(exist_ok=True)
    (folder / "Dockerfile").write_text("\n".join([*lines, f"# {uuid.uuid4()}"]))
    return folder


@heavy
@pytest.mark.parametrize("kind", ["docker", "podman"])
async def test_a_build_reaches_what_set_up_may_and_only_by_the_gateway(request, tiny_image, tmp_path, kind):
    run = uuid.uuid4().hex
    async with server("127.0.0.2") as (port, _), server("127.0.0.2") as (private, requests):
        runtime = request.getfixturevalue(f"{kind}_runtime").model_copy(update={"reachable": (f"127.0.0.2:{port}",)})
        (tmp_path / "local").write_text("mine")
        recipe(
            tmp_path,
            f"ARG BASE={tiny_image}\nFROM $BASE\nARG PORT={port}\nCOPY . /context",
            "ADD --chown=1:1 local \\\n # both kinds\n http://127.0.0.2:${PORT}/file.txt?v=1 /added/",
            f"RUN wget -q -O /fetched http://127.0.0.2:{port}; wget -q http://127.0.0.2:{private} 2>/refused; "
            "grep -c : /proc/net/dev >/devices; wget -Y off -q $http_proxy 2>/gateway; true",
        )
        async with opened(runtime, run, build=tmp_path) as sandbox:
            files = "cat /fetched /added/local /added/file.txt; stat -c %u:%a /added/file.txt; ls -A /context"
            assert (await sandbox.exec(files)).stdout == "hellominehello1:600\nDockerfile\nlocal\n"
            assert "403" in (await sandbox.exec("cat /refused")).stdout
            assert "400" in (await sandbox.exec("cat /gateway")).stdout
            assert (await sandbox.exec("grep -c : /proc/net/dev | cmp - /devices")).exit_code == 0
            with engine(runtime) as client:
                assert "proxy" not in str(client.inspect_image(containers(runtime, run)[0]["ImageID"])["Config"]["Env"])
    assert not requests and not containers(runtime, run)


@heavy
async def test_a_policy_that_forbids_a_download_fails_the_build(docker_runtime, tiny_image, tmp_path):
    async def refusal(runtime, **spec):
        with pytest.raises(Failure) as caught:
            async with opened(runtime, **spec):
                pass
        assert (caught.value.component, caught.value.retry) == ("image", False)
        return caught.value.message

    async with server("127.0.0.2") as (port, requests):
        url, base = f"http://127.0.0.2:{port}/file", f"FROM {tiny_image}"
        runtime = docker_runtime.model_copy(update={"reachable": (f"127.0.0.2:{port}",)})
        recipe(tmp_path / "db", base, f"RUN wget {url}")
        (compose := tmp_path / "compose.yaml").write_text("services: {db: {build: db}}")
        assert "403" in await refusal(runtime, compose=compose, network={"setup": NONE})

        listed = runtime.model_copy(update={"ceilings": {"setup": Network(mode="allowlist", hosts=["a.test"])}})
        added = recipe(tmp_path / "add", base, f"ADD {url} /")
        assert "policy is 'allowlist'" in await refusal(listed, build=added, build_policy=Network(mode="open"))

        with engine(runtime) as client:
            list(client.build(str(recipe(tmp_path / "base", base, f"ONBUILD ADD {url} /")), "trigger", rm=True))
        assert "has 'ONBUILD ADD" in await refusal(runtime, build=recipe(tmp_path / "child", "FROM trigger"))
    assert not requests


HEREDOCS = r"""
ARG FRUIT=plum
COPY <<END /out/filled
"$FRUIT" \$FRUIT
END
COPY --link --chmod=750 <<-'raw' /out/
	$FRUIT \n
	raw
RUN --mount=type=cache,target=/cache <<END
# it's a comment
cd /out
printf '%s\n' "$FRUIT" >script
END
RUN <<END
#!/bin/awk BEGIN { print "awk" >"/out/shebang" }
END
RUN cat <<A >/out/two && cat <<'B' >>/out/two
FROM $FRUIT
A
$FRUIT
B
"""


@heavy
async def test_here_documents_build_as_under_buildkit(docker_runtime, tiny_image, tmp_path):
    async with opened(docker_runtime, build=recipe(tmp_path, f"FROM {tiny_image}", HEREDOCS)) as sandbox:
        result = await sandbox.exec("cd /out; cat filled raw script shebang two; stat -c %a filled raw")
    assert result.stdout == '"plum" $FRUIT\n$FRUIT \\n\nplum\nawk\nFROM plum\n$FRUIT\n644\n750\n'


@heavy
@pytest.mark.parametrize("network", [None, "host"])
async def test_modes_and_platforms_build_as_under_buildkit(docker_runtime, tiny_image, tmp_path, network):
    (tmp_path / "bin").mkdir()
    for name in ("bin/run", "bin/secret", "key"):
        (tmp_path / name).write_text(name)
    (tmp_path / "Dockerfile.dockerignore").write_text("bin/secret")
    recipe(
        tmp_path,
        f"# syntax=docker/dockerfile:1.7\nFROM --platform=$BUILDPLATFORM {tiny_image}\nARG TARGETARCH\nWORKDIR /out",
        "COPY --chmod=0751 --link bin/ ./\nCOPY --chown=1:1 --chmod=400 k* ./",
        "RUN --network=default <<END\ntouch $TARGETARCH\nEND\nHEALTHCHECK --start-interval=1s CMD true",
    )
    async with opened(docker_runtime.model_copy(update={"build_network": network}), build=tmp_path) as sandbox:
        result = await sandbox.exec("stat -c %n:%a:%u *")
    assert result.stdout.split() == [f"{architecture()}:644:0", "key:400:1", "run:751:0"]


@heavy
async def test_a_download_s_checksum_and_mode_hold(docker_runtime, tiny_image, tmp_path):
    async with server("127.0.0.2") as (port, _):
        runtime = docker_runtime.model_copy(update={"reachable": (f"127.0.0.2:{port}",)})
        right = hashlib.sha256(b"hello").hexdigest()
        text = f"FROM {tiny_image}\nADD --chmod=755 --checksum=sha256:{right} http://127.0.0.2:{port}/a /a"
        async with opened(runtime, build=recipe(tmp_path, text)) as sandbox:
            assert (await sandbox.exec("stat -c %a /a")).stdout == "755\n"
        with pytest.raises(Failure, match=f"its checksum is sha256:{right}"):
            async with opened(runtime, build=recipe(tmp_path, text.replace(right, "0" * 64))):
                pass


@pytest.mark.parametrize("runtime", [Docker(), Docker(build_network="host"), Bubblewrap()])
@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("# syntax=someone/else", "# syntax=someone/else"),
        ("RUN --mount=type=secret,id=a \\\n true", "RUN --mount=type=secret,id=a"),
        ("RUN --mount=type=cache,target=/a --mount=target=/b true", "RUN --mount=target=/b"),
        ("run --network=none true", "RUN --network=none"),
        ("RUN --security=insecure true", "RUN --security=insecure"),
        ("COPY --parents a/b /c", "COPY --parents"),
        ("COPY --exclude=*.md . /c", "COPY --exclude=*.md"),
        ("COPY --chmod=u+x a /c", "COPY --chmod=u+x"),
        ("COPY --from=a --chmod=755 b /c", "COPY --chmod with --from"),
        ("ADD --chmod=755 a.tar /c", "ADD --chmod=755 a.tar"),
        ("ADD https://a.test/b.git#v1 /c", "ADD of the repository https://a.test/b.git#v1"),
        ("ENV A='${B%x}' C=${D#v}", "ENV with ${D#v}"),
    ],
)
def test_what_takes_buildkit_itself_is_refused_by_name_before_any_build(tmp_path, runtime, line, named):
    with pytest.raises(ConfigError, match=re.escape(f"uses '{named}', which takes BuildKit")):
        runtime.resolve(SandboxSpec(build=recipe(tmp_path, line, "FROM base")))


def test_a_variable_that_may_be_the_base_images_is_not_guessed(tmp_path):
    with pytest.raises(Failure, match=r"cannot tell the value of \$PATH in <<END"):
        Dockerfile(Build(recipe(tmp_path, "FROM base", "COPY <<END /path", "$PATH", "END")))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("RUN apk \\\n  add curl", None),
        ("RUN sh <<END\nadd a b\nEND", "RUN eval \"$(printf %b 'sh <<END\\nadd a b\\nEND\\n')\""),
        ("RUN echo '<<END' $((1<<2))", None),
        ("ADD --link http:/a /c", 'ADD ["./http:/a", "/c"]'),
        ("add a b /c/", 'ADD ["./a", "/c/"]\nADD ["./b", "/c/"]'),
        ('ADD --chown=1 ["a b", "/c"]', 'ADD --chown=1 ["./a b", "/c"]'),
        ("A\\\nDD $FROM_THE_IMAGE /c", 'ADD ["./$FROM_THE_IMAGE", "/c"]'),
        ("ONBUILD ADD http://a.test/b /c", 'ONBUILD ADD ["./http://a.test/b", "/c"]'),
    ],
)
def test_no_source_of_an_add_is_left_for_the_engine_to_download(tmp_path, line, expected):
    (tmp_path / "Dockerfile").write_text(f"FROM base AS one\nFROM one\n{line}")
    dockerfile = Dockerfile(Build(tmp_path))
    assert dockerfile.text == (expected and f"FROM base AS one\nFROM one\n{expected}\n")
    assert (dockerfile.bases, dockerfile.fetches) == ({"base": None}, [])


def test_a_base_images_trigger_is_refused_only_if_it_may_download():
    triggers = ["ADD . /app", "RUN make", "ADD $URL /", "add http://a.test /"]
    assert list(map(may_download, triggers)) == [False, False, True, True]
