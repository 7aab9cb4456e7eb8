import pytest


@pytest.fixture
def play(rig, base_image, request):
    """Outcomes by task, or with several harnesses by task and harness."""

    async def play(*harnesses, runtime="docker", runtime_keys=None, **values):
        values = values if "path" in values else {"path": "tasks", "image": base_image, **values}
        section = {"id": runtime}
        if runtime == "bubblewrap":
            section |= request.getfixturevalue("bubblewrap_runtime").model_dump(mode="json", exclude_unset=True)
        run = await rig(
            script=lambda prompt: "",
            tasksets=[{"id": "harbor", **values}],
            harnesses=[{"id": harness} for harness in harnesses],
            runtime=section | (runtime_keys or {}),
            run={"group_size": 1},
        )
        outcomes = {(o.identity.task_id, o.identity.harness.rpartition(":")[2]): o for o, _ in await run.play()}
        return outcomes if len(harnesses) > 1 else {task: outcome for (task, _), outcome in outcomes.items()}

    return play
