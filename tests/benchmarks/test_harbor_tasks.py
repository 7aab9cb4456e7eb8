import json

import pytest

from benchmarks.harbor_tasks import main
from tests.tasksets.harbor.folders import passes_if, write_task


@pytest.mark.heavy
def test_the_command_names_each_task_that_is_not_right_with_its_cause(bubblewrap_runtime, tmp_path, capsys):
    [image] = [path for name, path in bubblewrap_runtime.images.items() if name == bubblewrap_runtime.image]
    toml = "environment.docker_image = 'base'\n"
    write_task(tmp_path / "tasks/right", toml, passes_if("[ -e /done ]"), "touch /done")
    write_task(tmp_path / "tasks/free", toml, f"echo anything goes; {passes_if('true')}")
    write_task(tmp_path / "tasks/odd", toml + "environment.gpus = 1")
    options = ["--runtimes", "bubblewrap", "--out", str(tmp_path), "--set", f"runtime.images.base={image}"]
    assert main([str(tmp_path / "tasks"), *options]) == 1
    said = capsys.readouterr().out
    assert "1 of 3 tasks give oracle 1 and noop 0 under bubblewrap" in said
    assert "bubblewrap/noop: anything goes" in said and "bubblewrap/oracle: refused: " in said
    results = json.loads(next(tmp_path.glob("*/results.json")).read_text())
    assert {each["agent"]: each["reward"] for each in results if each["task"] == "right"} == {"oracle": 1, "noop": 0}
