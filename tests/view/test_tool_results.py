import pytest

from rollout_farm.trace.messages import Message
from rollout_farm.view.tool_results import failure_in


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("x\n" * 500 + "[exit status 2]", "exit 2"),
        ("[exit status 0]", None),
        ("so far\n[killed after 0.5 seconds]", "timed out"),
        ("Error: there is no tool 'a'.", "error"),
        ("Exit code 127\nbash: a: not found", "exit 127"),
        ("Wall time: 0.1 seconds\nProcess exited with code 1\nOutput:\n" + "x\n" * 500, "exit 1"),
        ('{\n  "returncode": -1,\n  "output": ""\n}', "exit -1"),
        ("<returncode>3</returncode>", "exit 3"),
        ("no\nCommand failed with exit code: 4.", "exit 4"),
        ("[Command finished with exit code 0]", None),
        ("x\n" * 500 + "Exit code 1\n" + "x\n" * 500, None),
        ("No Error: it returns exit code 1 if asked", None),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_failure_is_read_from_the_start_or_the_end_of_a_result(text, failure):
    assert failure_in(Message.of("tool", text)) == failure
    assert failure_in(Message.of("assistant", text)) is None
