import subprocess
import sys

import rollout_farm


def test_the_public_names_are_these_and_all_load():
    names = (
        "Agent Assignment Attempt Block Case ConfigError Credit Engine Exit Failure FarmError Feed Harness Image "
        "Judge Message Program Refused Ruling Runtime Sandbox SandboxSpec Score Task Taskset Team Text Tool "
        "ToolCall ToolFormat Trace Verdict metric open_run reward run sampled_logprobs shared_setup stop "
        "tool try_rollout"
    )
    assert sorted(rollout_farm.__all__) == names.split()
    assert [getattr(rollout_farm, name).__name__ for name in names.split()] == names.split()


def test_the_command_line_loads_nothing_heavy_until_a_command_runs():
    code = "import sys, rollout_farm.cli; print(*{'ray', 'torch', 'pyarrow', 'aiohttp', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
