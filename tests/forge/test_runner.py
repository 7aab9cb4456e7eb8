import pytest

from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.forge.item_taskset import ItemTaskset
from rollout_farm.forge.output import StepOutput
from rollout_farm.forge.runner import Runner


class Repeater(ItemTaskset):
    async def make(self, item, attempt, metrics):
        return {"text": "é\ud83d" * item["times"]}


async def test_a_product_far_longer_than_a_log_comes_back_whole(forge):
    output = StepOutput(forge.output, "docs")
    items = [{"id": "long", "times": 50_000}, {"id": "too long", "times": 500_000}]
    made = await Runner(Source({}, forge.folder), output, forge).make("repeat", Repeater, items, {})
    assert [each.product for each in made] == [{"text": "é\ud83d" * 50_000}]
    assert output.dropped == {"too_large": 1}


def test_a_steps_runs_are_no_training_runs_to_chart(forge):
    source = Source({"metrics": {"wandb_project": "training"}}, forge.folder)
    assert Runner(source, StepOutput(forge.output, "docs"), forge).config().metrics.wandb_project is None


async def test_an_output_that_holds_something_else_is_refused_untouched(forge):
    forge.output.mkdir()
    (forge.output / "tasks.jsonl").write_text("mine")
    with pytest.raises(ConfigError, match="holds files that forge did not write"):
        await forge("calibrate")
    assert [file.read_text() for file in forge.output.iterdir()] == ["mine"]
    (forge.output / "report.json").write_text('{"step": "docs", "format": 1}')
    with pytest.raises(ConfigError, match="belongs to `forge docs`"):
        await forge("calibrate")


@pytest.mark.parametrize(
    ("step", "keys", "message"),
    [
        ("dosc", {}, "'dosc' is not a step"),
        ("docs", {}, "forge.docs.path is required"),
        ("evolve", {"round": 2}, "did you mean 'rounds'"),
    ],
)
async def test_a_bad_section_is_named_before_the_output_is_made(forge, step, keys, message):
    with pytest.raises(ConfigError, match=message):
        await forge(step, keys)
    assert not forge.output.exists()


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    output = StepOutput(tmp_path, "code")
    for name in ("first", "second"):
        with output.write_folder("tasks") as folder:
            (folder / name).touch()
    with pytest.raises(KeyboardInterrupt), output.write_folder("tasks") as folder:
        (folder / "third").touch()
        raise KeyboardInterrupt
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["second", "tasks"]
