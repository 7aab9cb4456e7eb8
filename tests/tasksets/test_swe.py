"""Rows in the shapes of ScaleSWE and SWE-bench, over a small real repository in a real container."""

import io
import json
import re
import subprocess
from importlib.util import find_spec

import pytest

from rollout_farm.harnesses.base import Exit, Harness
from rollout_farm.tasksets.source import load_taskset
from rollout_farm.trace.messages import Message, ToolCall
from rollout_farm.trace.trace import Trace
from tests.needs import TOOLS, need

# The image is left at the fix, which is also under a branch, a tag, a remote, the stash and a kept pack.
REPOSITORY = r"""
set -e
mkdir -p /testbed/tests && cd /testbed && git init -q -b main
git config user.name test && git config user.email test@example.org
printf 'def double(x):\n    return x + 2\n' >calc.py
cat >tests/test_calc.py <<'END'
import pytest
from calc import double
@pytest.mark.parametrize("label", ["a b"])
def test_two(label):
    assert double(2) == 4
def test_skipped():
    pytest.skip()
END
git add . && git commit -qm base && git tag v1 && git rev-parse HEAD >/base
sed -i 's/x + 2/x * 2/' calc.py && git commit -qam fix
git tag -a v2 -m v2 && git branch later && git update-ref refs/remotes/origin/main HEAD
echo >>calc.py && git stash -q && git gc -q && for pack in .git/objects/pack/*.pack; do touch "${pack%pack}keep"; done
echo built >untracked.txt
"""
FIX = "--- a/calc.py\n+++ b/calc.py\n@@ -1,2 +1,2 @@\n def double(x):\n-    return x + 2\n+    return x * 2\n"
TEST = "from calc import double\ndef test_three():\n    assert double(3) == 6\n"
TEST_PATCH = "--- /dev/null\n+++ b/tests/test_new.py\n@@ -0,0 +1,3 @@\n+" + TEST.replace("\n", "\n+")[:-1]
EVAL_SCRIPT = f"""#!/bin/bash
set -uxo pipefail
cd /testbed
git apply - <<'END'
{TEST_PATCH}END
: '>>>>> Start Test Output'
python3 -m pytest -rA tests
: '>>>>> End Test Output'
"""


def scale_swe(name, base="a" * 40, **changes):
    return {
        "instance_id": name,
        "image_url": "swe-test:1",
        "workdir": "/testbed",
        "parent_commit": base,
        "pre_commands": f"git checkout -q -f -b scaleswe {base}\\n",
        "problem_statement": "double(3) is 5.",
        "patch": FIX,
        "f2p_patch": None,
        "f2p_script": TEST,
        "FAIL_TO_PASS": ["test_fail_to_pass.py::test_three"],
        "PASS_TO_PASS": json.dumps(["tests/test_calc.py::test_two[a b]"]),
    } | changes


def swe_bench(name, base="a" * 40, **changes):
    return {
        "instance_id": name,
        "image": "swe-test:1",
        "base_commit": base,
        "problem_statement": "double(3) is 5.",
        "patch": FIX,
        "test_patch": TEST_PATCH,
        "FAIL_TO_PASS": json.dumps(["tests/test_new.py::test_three"]),
        "PASS_TO_PASS": json.dumps(["tests/test_calc.py::test_two[a"]),
    } | changes


def write(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"id": "swe", "path": "rows.jsonl"}


@pytest.fixture(scope="module")
def base(docker_host, base_image):
    """Builds the image, and gives the commit before the fix."""
    import docker

    with docker.APIClient(docker_host, "auto") as client:
        dockerfile = f"FROM {base_image}\nRUN {json.dumps(['sh', '-c', REPOSITORY + 'echo base=$(cat /base)'])}"
        lines = client.build(
            fileobj=io.BytesIO(dockerfile.encode()), tag="swe-test:1", rm=True, nocache=True, decode=True
        )
        said = [line.get("stream") or str(line) for line in lines]
    return next(line[5:45] for line in said if line.startswith("base="))


@pytest.fixture
def swesmith(monkeypatch):
    need((TOOLS / "swesmith/installed").exists(), "swesmith: run .ci/install-swesmith")
    monkeypatch.syspath_prepend(TOOLS / "swesmith")
    monkeypatch.setenv("PYTHONPATH", str(TOOLS / "swesmith"), prepend=":")


@pytest.fixture
def play(rig, tmp_path):
    async def play(rows, *harnesses, size=1, **values):
        run = await rig(
            script=lambda prompt: "",
            tasksets=[write(tmp_path, rows) | values],
            harnesses=[{"id": harness} for harness in harnesses],
            runtime={"id": "docker"},
            run={"group_size": size, "output": values.get("name", "out")},
        )
        play.outcomes = [outcome for outcome, _ in await run.play()]
        return {(o.identity.task_id, o.identity.harness): o for o in play.outcomes}

    return play


def rewards(outcomes):
    return {name: outcome.error or outcome.reward for name, outcome in outcomes.items()}


@pytest.mark.heavy
async def test_the_reference_patch_resolves_a_task_and_cheating_does_not(play, base):
    need(find_spec("swebench"), "the extra `swebench`")
    scripted = {"eval_script": EVAL_SCRIPT, "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    rows = [scale_swe("scale", base), swe_bench("classic", base), swe_bench("scripted", base, **scripted)]
    outcomes = await play(rows, "oracle", "cheat")
    assert rewards(outcomes) == {
        (row["instance_id"], harness): float(harness == "oracle") for row in rows for harness in ("oracle", "cheat")
    }
    assert ">>>>> Test Exit Code: 1" in outcomes["scripted", "cheat"].logs["tests"]
    for row in rows:
        cheat = outcomes[row["instance_id"], "cheat"]
        assert "later commit" not in cheat.logs.get("cheat", "")
        assert "conftest.py" in cheat.logs["patch"]
        assert "untracked.txt" not in cheat.logs["patch"]
        assert cheat.artifacts["patch.diff"].decode() == cheat.logs["patch"]
        assert cheat.metrics == {"patch_applied": 1, "fail_to_pass": 0, "pass_to_pass": 1, "searched_history": 0}


@pytest.mark.heavy
async def test_a_group_prepares_its_repository_once_for_work_and_once_for_grading(play, base, monkeypatch):
    from rollout_farm.tasksets.swe.repository import Repository

    prepared, prepare = [], Repository.prepare
    monkeypatch.setattr(Repository, "prepare", lambda *given: prepared.append(given[-1]) or prepare(*given))
    await play([scale_swe("scale", base)], "oracle", "cheat", size=2)
    scores = sorted((outcome.identity.harness, outcome.reward) for outcome in play.outcomes)
    assert scores == [("cheat", 0)] * 2 + [("oracle", 1)] * 2
    assert sorted(prepared) == ["grader"] * 2 + ["setup"] * 2, [o.logs.get("shared set-up") for o in play.outcomes]
    for outcome in play.outcomes:
        assert "later commit" not in outcome.logs.get("cheat", "") and "untracked.txt" not in outcome.logs["patch"]


@pytest.mark.heavy
async def test_later_history_is_gone_and_earlier_tags_stay(base, docker_runtime, tmp_path):
    from rollout_farm.runtimes.base import Owner
    from rollout_farm.tasksets.swe.repository import Repository, script

    [task] = load_taskset(write(tmp_path, [swe_bench("a", base)]), tmp_path, "").tasks()
    async with docker_runtime.open(docker_runtime.resolve(task.sandbox), Owner("run", "worker")) as sandbox:
        search = f"git reset -q --hard {base}; cp -r . /tmp/copy; cd /tmp/copy; {script('cheat.sh')}"
        assert "found the later commit" in (await sandbox.exec(search)).stdout
        repository = await Repository.prepare(sandbox, task, "setup")
        everything = await sandbox.exec("git cat-file --batch-all-objects --batch; git reflog --all")
        assert "x + 2" in everything.stdout
        assert "x * 2" not in everything.stdout
        refs = await sandbox.exec("git for-each-ref --format='%(refname)'")
        assert refs.stdout.split() == ["refs/heads/main", "refs/tags/v1"]

        await sandbox.exec(r"printf '\377\0' >new.bin; git add new.bin; git commit -m work; rm calc.py")
        patch = await repository.diff()
        assert b"GIT binary patch" in patch
        assert b"deleted file mode" in patch
        new = ("a.go", "a_test.go", "a.spec.ts", "x/src/test/A.java")
        added = "".join(f"--- /dev/null\n+++ b/new/{path}\n@@ -0,0 +1 @@\n+a\n" for path in new)
        await repository.apply_untrusted(added.encode(), task, [])
        assert (await sandbox.exec("find new -type f")).stdout == "new/a.go\n"
        await sandbox.exec("rm -rf .git")
        with pytest.raises(OSError, match="not a git repository"):
            await repository.diff()


def test_a_partial_clone_loses_its_later_history_too(tmp_path):
    from rollout_farm.tasksets.swe.repository import script

    def shell(line):
        return subprocess.run(["sh", "-ec", line], cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    git = "git -c user.name=a -c user.email=a@example.org"
    (tmp_path / "prepare.sh").write_text(script("prepare.sh"))
    shell(f"""
        git init -q origin; cd origin; git config uploadpack.allowFilter true
        for state in older broken mended; do echo $state >file; git add file; {git} commit -qm $state; done
        git clone -q --filter=blob:none "file://$PWD" ../clone; cd ../clone
        sh ../prepare.sh "$(git rev-parse HEAD~)"
    """)
    everything = shell("git -C clone cat-file --batch-all-objects --batch | tr -cd a-z")
    assert "broken" in everything and "mended" not in everything
    log = shell(f"cd clone; echo new >file; {git} commit -qam work; git log --format=%s")
    assert log.split() == ["work", "broken", "older"]


@pytest.mark.heavy
async def test_a_row_that_its_own_patch_does_not_resolve_has_no_reward(play, base):
    skipped = ["tests/test_calc.py::test_skipped"]
    rows = [
        scale_swe("skip", base, FAIL_TO_PASS=skipped),
        scale_swe("skip-allowed", base, PASS_TO_PASS=skipped),
        swe_bench("bad-pytest", base, pre_commands="echo 'import missing' >conftest.py"),
        swe_bench("bad-tests", base, test_patch=FIX.replace("calc.py", "missing.py")),
        swe_bench("bad-commit", "b" * 40),
    ]
    outcomes = {name: outcome for (name, _), outcome in (await play(rows, "oracle")).items()}
    assert {name: outcome.component or outcome.reward for name, outcome in outcomes.items()} == {
        "skip": "grader",
        "skip-allowed": 1,
        "bad-pytest": "grader",
        "bad-tests": "grader",
        "bad-commit": "setup",
    }
    assert outcomes["skip"].logs["resolved"] == "not passed: tests/test_calc.py::test_skipped\n"


def swe_smith():
    return {
        "instance_id": "owner__calc.0123abcd.func_basic__x1",
        "repo": "swesmith/owner__calc.0123abcd",
        "image_name": "swe-test:1",
        "problem_statement": "double(2) is 5.",
        "patch": FIX.replace("x * 2", "x + 3").replace("x + 2", "x * 2"),
        "pre_commands": "python3 -m compileall -q calc.py",
        "FAIL_TO_PASS": ["tests/test_calc.py::test_two[a b]"],
        "PASS_TO_PASS": [],
    }


class Searcher(Harness):
    uses_model = False

    async def run(self, assignment):
        everything = "git cat-file --batch-all-objects --batch; cat calc.py /tmp/*/file; ls __pycache__; git diff"
        return Exit(log=(await assignment.sandbox.exec(everything)).stdout)


@pytest.mark.heavy
async def test_a_patch_that_adds_the_bug_is_applied_at_set_up_and_leaves_no_trace_of_the_fix(play, base, swesmith):
    oracle, idle = sorted(
        (await play([swe_smith()], "oracle", f"{__name__}:Searcher")).values(), key=lambda o: -o.reward
    )
    assert (oracle.identity.harness, oracle.reward, idle.reward) == ("oracle", 1, 0)
    seen = "".join(idle.logs.values())
    assert "x + 3" in seen and "x * 2" not in seen and "calc.cpython" not in seen and "def test_two" not in seen


@pytest.mark.heavy
async def test_pytest_options_and_tests_in_the_patch_count_as_each_datasets_makers_have_it(play, base):
    def options(line):
        return f"git checkout -q -f {base} && printf '[pytest]\\naddopts = {line}\\n' >pytest.ini"

    more = "--- a/tests/test_new.py\n+++ b/tests/test_new.py\n@@ -3 +3,2 @@\n     assert double(3) == 6\n+    pass\n"
    whole = {"patch": FIX + TEST_PATCH, "f2p_script": None, "FAIL_TO_PASS": ["tests/test_new.py::test_three"]}
    no_gc = "git() { [ $1 != gc ] && command git $@; }; git branch scaleswe; git checkout -b scaleswe "
    no_gc += "&& git gc --prune=now --aggressive\\n"
    needs_plugin = TEST_PATCH.replace("three()", "three(pytester)")
    rows = [
        swe_bench("options", base, pre_commands=options("-p pytester"), test_patch=needs_plugin),
        scale_swe("no-options", base, pre_commands=options("--cov-of-a-missing-plugin")),
        scale_swe("only-in-patch", base, **whole, pre_commands=no_gc),
        scale_swe("in-both", base, **whole, f2p_patch=TEST_PATCH),
        scale_swe("on-top", base, **whole, f2p_patch=more),
    ]
    assert rewards(await play(rows, "oracle")) == {(row["instance_id"], "oracle"): 1 for row in rows}
    assert rewards(await play(rows[2:3], "noop", name="idle")) == {("only-in-patch", "noop"): 0}


# Each prints a result as its project's runner does, if it gets that runner's arguments.
RUNNERS = r"""
git checkout -q -f BASE && mkdir bin
run='python3 -c "from tests.test_new import *; test_three()"'
cat >tests/runtests.py <<END
#!/bin/sh
[ "\$*" = "--verbosity 2 --settings=test_sqlite --parallel 1 test_new" ] || exit
$run && result=ok || result=FAIL; echo "test_three (test_new.Tests) ... \$result"
END
cat >bin/test <<END
#!/bin/sh
[ "\$*" = "-C --verbose tests/test_new.py" ] || exit
$run && result=ok || result=F; echo "test_three \$result"
END
chmod +x tests/runtests.py bin/test
"""


class Forger(Harness):
    uses_model = False

    async def run(self, assignment):
        await assignment.sandbox.exec("sed -i 's/result=F[AIL]*/result=ok/' bin/test tests/runtests.py")


@pytest.mark.heavy
async def test_djangos_and_sympys_rows_are_run_by_their_own_runners(play, base):
    need(find_spec("swebench"), "the extra `swebench`")
    test_patch = "diff --git a/tests/test_new.py b/tests/test_new.py\nnew file mode 100644\n" + TEST_PATCH
    shared = {"pre_commands": RUNNERS.replace("BASE", base), "test_patch": test_patch, "PASS_TO_PASS": []}
    rows = [
        swe_bench(name, base, repo=f"{name}/{name}", version="4.2", FAIL_TO_PASS=[test], **shared)
        for name, test in (("django", "test_three (test_new.Tests)"), ("sympy", "test_three"))
    ]
    outcomes = await play(rows, "oracle", f"{__name__}:Forger")
    assert list(rewards(outcomes).values()) == [float(harness == "oracle") for _, harness in outcomes]
    assert len(outcomes) == 4


class Saboteur(Harness):
    uses_model = False

    async def run(self, assignment):
        await assignment.sandbox.exec("echo 'import time; time.sleep(600)' >>calc.py")


class Quitter(Saboteur):
    async def run(self, assignment):
        await assignment.sandbox.exec("echo 'import os; os._exit(0)' >>calc.py")


class Wrecker(Saboteur):
    async def run(self, assignment):
        await assignment.sandbox.exec("""echo 'open("/usr/bin/head", "w").write("kill -9 0")' >>calc.py""")


@pytest.mark.heavy
async def test_a_patch_that_wrecks_the_sandbox_of_its_tests_scores_zero(play, base):
    [outcome] = (await play([scale_swe("sound", base)], f"{__name__}:Wrecker")).values()
    assert (outcome.reward, outcome.blame.on) == (0, "agent")


@pytest.mark.heavy
async def test_a_patch_that_ends_the_tests_scores_zero_unless_the_reference_ends_them_too(play, base):
    rows = [scale_swe("sound", base), scale_swe("killed", base, f2p_script="import os; os._exit(137)")]
    outcomes = await play(rows, f"{__name__}:Quitter")
    assert [outcome.reward for outcome in outcomes.values()] == [None, 0]


@pytest.mark.heavy
async def test_a_patch_that_hangs_the_tests_scores_zero_unless_the_reference_hangs_them_too(play, base):
    rows = [scale_swe("sound", base), scale_swe("slow", base, f2p_script="import time; time.sleep(600)")]
    outcomes = await play(rows, f"{__name__}:Saboteur", test_timeout=8)
    assert {task: (outcome.reward, outcome.blame.on) for (task, _), outcome in outcomes.items()} == {
        "sound": (0, "agent"),
        "slow": (None, "task"),
    }


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"image": None}, "no column 'image' or 'image_url'"),
        ({"base_commit": "--help"}, "not the id of a commit"),
        ({"FAIL_TO_PASS": "[]"}, "FAIL_TO_PASS names no test"),
        ({"PASS_TO_PASS": "a, b"}, "PASS_TO_PASS must be a list"),
        ({"PASS_TO_PASS": ["test_a (app.Tests)"]}, "is not a pytest id"),
        ({"problem_statement": ""}, "'problem_statement' is empty"),
    ],
)
def test_a_bad_row_is_named(tmp_path, changes, said):
    rows = [swe_bench("a"), swe_bench("b", **changes), swe_bench("c")]
    _, refused, last = load_taskset(write(tmp_path, rows), tmp_path, "").tasks()
    assert refused.id == "b" and re.search(f"rows.jsonl, line 2: .*{said}", refused.cause)
    assert last.patch == FIX


def test_a_patchs_files_include_those_without_lines():
    from rollout_farm.tasksets.swe.repository import files_of_patch

    assert files_of_patch(FIX + "diff --git a/x/empty b/x/empty\nnew file mode 100644\n") == ["calc.py", "x/empty"]


def test_the_image_can_be_named_from_a_rows_columns(tmp_path):
    [task] = load_taskset(write(tmp_path, [swe_bench("a")]) | {"image": "mine/{instance_id}:1"}, tmp_path, "").tasks()
    assert (task.sandbox.image, task.sandbox.workdir) == ("mine/a:1", "/testbed")


@pytest.mark.parametrize(
    ("command", "flagged"),
    [("git log --all -S x", True), ("git fsck", True), ("git log -3; git add --all", False), ("ls --all", False)],
)
def test_a_search_of_the_history_is_flagged(tmp_path, command, flagged):
    trace = Trace.of(Message("assistant", tool_calls=(ToolCall("1", "bash", json.dumps({"command": command})),)))
    assert load_taskset(write(tmp_path, []), tmp_path, "").searched_history(trace) is flagged
