"""A build is under the set-up policy. The engines have loopback alone, so only the gateway leads out."""

import uuid

import pytest

from rollout_farm.errors import Failure
from rollout_farm.runtimes.docker.dockerfile import Dockerfile, may_download
from rollout_farm.runtimes.docker.images import Build
from rollout_farm.runtimes.spec import Network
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
