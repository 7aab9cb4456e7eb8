"""Which differences between two plays are cosmetic, and how names that are new in each play are mapped."""

import json

import pytest

from rollout_farm.proxy.comparing import difference
from rollout_farm.proxy.renaming import Names
from rollout_farm.trace.messages import Image, Message, ToolCall

CODEX = "Chunk ID: {}\nWall time: {} seconds\nProcess running with session ID {}\nOriginal token count: {}\nOutput:\n"
QWEN = "Background shell started.\nid: {0}\noutput file: /root/tmp/{1}/background-shells/{2}/shell-{0}.output"
UUID, OTHER_UUID = "0199a0c1-5f3e-7c10-9d2b-0123456789ab", "0199a0c2-1111-7abc-8def-ba9876543210"


def compare(command, recorded, new, names=None):
    reply = Message("assistant", tool_calls=(ToolCall("1", "bash", json.dumps({"command": command})),))
    return difference(Message.of("tool", recorded), Message.of("tool", new), reply, Names() if names is None else names)


@pytest.mark.parametrize(
    ("command", "recorded", "new"),
    [
        ("ls -l", "-rw-r--r-- 1 root root 4 Dec 31 23:59 a", "-rw-r--r-- 1 root root 4 Jan  1 00:01 a"),
        ("date", "Thu Dec 31 23:59:58 UTC 2026", "Fri Jan  1 00:00:03 UTC 2027"),
        ("stat a", "Modify: 2026-12-31 23:59:58.123456789 +0000", "Modify: 2027-01-01 00:00:03.000000001 +0000"),
        ("curl -i x", "Date: Thu, 31 Dec 2026 23:59:58 GMT", "Date: Fri, 01 Jan 2027 00:00:03 GMT"),
        ("cat log", '[31/Dec/2026 23:59:58] "GET /"', '[01/Jan/2027 00:00:03] "GET /"'),
        ("", "Today's date is 2026-12-31.", "Today's date is 2027-01-01."),
        ("pytest", "===== 3 passed in 9.98s =====", "==== 3 passed in 10.02s ====="),
        ("time make", "real\t0m0.004s", "real\t1m2.100s"),
        ("time make", r'{"output": "real\t0m0.004s\n"}', r'{"output": "real\t0m0.014s\n"}'),
        ("python a.py", "<A object at 0x7f3a2c1d9e50>", "<A object at 0x7fbb00112230>"),
        ("", CODEX.format("4f1a2b", "0.2511", 4711, 9), CODEX.format("0c9d77", "10.0003", 93012, 10)),
        ("", QWEN.format("bg_7e476008", "a" * 64, UUID), QWEN.format("bg_ceb32153", "b" * 64, OTHER_UUID)),
        ("", "Exit Code: 0\nProcess Group PGID: 156", "Exit Code: 0\nProcess Group PGID: 159"),
        ("mktemp", "/tmp/tmp.Ab3dEf9hIj", "/tmp/tmp.zzY81kLmn0"),
        ("pytest", "/tmp/pytest-of-root/pytest-0/a", "/tmp/pytest-of-root/pytest-1/a"),
        ("git commit -m x", "[main 1a2b3c4] x\n 1 file changed", "[main 9f8e7d6] x\n 1 file changed"),
        ("serve &", "root@0123456789ab:/srv# serve &\n[1] 57", "root@ba9876543210:/srv# serve &\n[1] 112"),
        ("cd a && nohup serve >log 2>&1 & echo $!; sleep 1", "57", "112"),
        ("ps aux | grep serve", "root   57  0.0  2576 ?  S  23:59 serve", "root  112  0.3  2580 ?  S  00:01 serve"),
        ("", "├── proc/\n│   ├── 1/\n│   └── 117/\n└── srv/", "├── proc/\n│   └── 1/\n└── srv/"),
        ("find . -name '*.py'", "./a.py\n./b.py", "./b.py\n./a.py"),
    ],
)
def test_a_cosmetic_difference_passes(command, recorded, new):
    assert compare(command, recorded, new) is None


@pytest.mark.parametrize(
    ("command", "recorded", "new"),
    [
        ("cat secret", "57", "112"),
        ("cat secret", "0.57", "0.12"),
        ("cat secret", "9f8e7d6c5b4a", "0123456789ab"),
        ("cat secret", "Marbles 12", "Marbles 31"),
        ("cat secret", "[code 1a2b3c4]", "[code 9f8e7d6]"),
        ("Rscript secret.R", "[1] 57", "[1] 12"),
        ("cat secret", UUID, OTHER_UUID),
        ("cat secret", "session id: 5711", "session id: 1127"),
        ("cat secret", "task_id: red", "task_id: blue"),
        ("cat secret", "a\nb", "b\na"),
        ("cat secret; serve & echo $!", "57\n9", "112\n9"),
        ("serve & echo $! >pid; cat secret", "57", "112"),
        ("cat secret & echo $!", "57\n9", "112\n9"),
        ("echo $RANDOM $$", "57 9", "112 9"),
        ("ps aux", "root 57 serve", "root 57 sleep"),
        ("find .", "./a.py\n./b.py", "./a.py\n./c.py"),
        ("ls -l", "-rw-r--r-- 1 root root 4 Dec 31 23:59 a", "-rw-r--r-- 1 root root 5 Dec 31 23:59 a"),
        ("pytest", "3 passed in 0.10s", "2 passed in 0.10s"),
        ("cat a.py", "if a:\n    b()", "if a:\nb()"),
        ("curl x", "ok", "Connection refused"),
    ],
)
def test_a_real_difference_is_quoted(command, recorded, new):
    assert "was recorded" in compare(command, recorded, new)


def test_another_image_is_a_real_difference():
    one, other = (Message("user", (Image(f"data:,{name}"),)) for name in "ab")
    assert difference(one, other, None, Names()) == "an image is not the recorded one"


def test_a_number_is_renamed_only_where_it_stands_for_that_thing():
    names = Names()
    assert compare("", CODEX.format("a", "1.0", 4711, 1), CODEX.format("b", "1.0", 93012, 1), names) is None
    assert compare("serve >log & echo $!", "57", "112", names) is None
    assert names.as_new('{"session_id": 4711, "chars": "4711"}') == '{"session_id": 93012, "chars": "4711"}'
    assert names.as_new(r"x = 57\nkill -9 57 58; cat /proc/57/stat") == r"x = 57\nkill -9 112 58; cat /proc/112/stat"
    assert names.as_recorded("session ID 93012 has 93012 lines") == "session ID 4711 has 93012 lines"


def test_codex_may_list_its_sessions_in_another_order():
    names, listed = Names(), "<command_sessions>running {}</command_sessions>".format
    names.add("session", "1000", "4000")
    names.add("session", "2000", "3000")
    assert compare("", listed("1000, 2000"), listed("3000, 4000"), names) is None
    assert compare("", listed("1000, 2000"), listed("3000"), names) is not None


def test_a_process_id_that_is_given_out_again_means_the_new_process():
    names = Names()
    names.add("pid", "57", "12")
    names.forget_reused("57\n")
    assert names.as_new("kill 57") == "kill 57"


def test_a_long_name_is_renamed_wherever_it_stands():
    names = Names()
    assert compare("", f'{{"agent_id":"{UUID}"}}', f'{{"agent_id":"{OTHER_UUID}"}}', names) is None
    assert names.as_new(f'{{"targets": ["{UUID}"]}}') == f'{{"targets": ["{OTHER_UUID}"]}}'
    assert compare("", f"{UUID} is done", f"{OTHER_UUID} is done", names) is None
