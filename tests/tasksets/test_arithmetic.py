import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.arithmetic import Arithmetic
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Trace


def test_sums_are_right_and_follow_the_seed():
    tasks = list(Arithmetic(count=200, operations=("+", "-", "*")).tasks())
    assert [task.answer for task in tasks] == [str(eval(task.prompt[8:-1])) for task in tasks]
    assert list(Arithmetic().tasks()) == list(Arithmetic().tasks()) != list(Arithmetic(seed=1).tasks())


def test_no_pair_of_operands_is_in_both_splits():
    train, test = (
        {frozenset(task.id.split("+")) for task in Arithmetic(count=1000, split=split, seed=seed).tasks()}
        for seed, split in enumerate(["train", "test"])
    )
    assert len(test) > 500
    assert not train & test


def test_listing_numbers_is_one_guess():
    taskset = Arithmetic(count=100)
    listing = Trace.of(Message.of("assistant", ", ".join(map(str, range(200)))))
    assert not any(taskset.correct(task, listing) for task in taskset.tasks())
    assert all(taskset.correct(t, Trace.of(Message.of("assistant", f"{t.id} = {t.answer}."))) for t in taskset.tasks())


@pytest.mark.heavy
def test_asking_for_more_sums_than_exist_is_refused():
    with pytest.raises(ConfigError, match=r"has only \d+ sums"):
        list(Arithmetic(count=100, digits=1).tasks())
