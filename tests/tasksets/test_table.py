import json
from datetime import date
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.tasksets import answers
from rollout_farm.tasksets.source import iter_listed, iter_tasks, load_taskset
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.trace.messages import Image, Message, Text
from rollout_farm.trace.trace import Trace
from tests.needs import need

ROWS = [
    {"prompt": "Café, 2+2?", "answer": "4", "level": "easy"},
    {"prompt": 'Say "a;b"\nnow', "answer": "007", "level": "hard"},
]
CSV = 'prompt,answer,level\n"Café, 2+2?",4,easy\n"Say ""a;b""\nnow",007,hard\n'
SEMICOLONS = 'prompt;answer;level\nCafé, 2+2?;4;easy\n"Say ""a;b""\nnow";007;hard\n'
TURKISH = "Ağrı Dağı kaç metre yüksekliğindedir?"  # noqa: RUF001
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, id="table", **values):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(iter_listed(load_taskset({"id": id, "path": name, **values}, tmp_path, "tasksets.0"), 0))

    return read


def test_a_row_gives_the_task_that_validating_it_would(read):
    for task in read("tasks.jsonl", JSONL * 2):
        assert task == Task(**{key: getattr(task, key) for key in task.model_fields_set})
        assert task.id.partition("-")[0] == task.model_copy(update={"id": "row"}).digest()


def replying(text):
    return Trace.of(Message.of("user", "?"), Message.of("assistant", text))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", CSV.encode("utf-16-be")),
        ("a.csv", CSV.encode("cp1252")),
        ("a.csv", CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", SEMICOLONS),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.tsv", 'prompt\tanswer\tlevel\nCafé, 2+2?\t4\teasy\n"Say ""a;b""\nnow"\t007\thard'),
        ("a.csv", CSV.replace("prompt,answer,level", " Question , ANSWER,Level,,")),
        ("a.csv", 'Answer\n"My tasks, 2nd try",,\n\n' + CSV.replace("easy\n", "easy\n,,\n\nprompt,answer,level\n")),
        ("a.csv", CSV.replace(",4,", ", 4.0 ,").replace("007", '="007"')),
        ("a.jsonl", JSONL.replace('"4"', "4")),
        ("a.jsonl", JSONL.replace('"4"', "4.0").replace("answer", "Answer ")),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_tasks(read, name, content):
    tasks = read(name, content)
    assert [{"prompt": task.prompt, "answer": task.answer, **task.info} for task in tasks] == ROWS
    assert tasks == read("clean.jsonl", JSONL)


def test_parquet_gives_the_same_tasks(read, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read("a.parquet", None) == read("clean.jsonl", JSONL)


@pytest.mark.heavy
def test_a_hugging_face_dataset_gives_the_same_tasks(read, tmp_path, monkeypatch):
    try:
        import datasets
    except ImportError:
        need(False, "the extra `datasets`")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/test.jsonl").write_text(JSONL)
    assert read(None, None, dataset="mine", split="test") == read("clean.jsonl", JSONL)
    with pytest.raises(ConfigError, match=r"could not be loaded.*train"):
        read(None, None, dataset="mine")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", None, "a.csv does not exist"),
        ("a.xlsx", "", "not a readable workbook"),
        ("a.xls", "", "save other workbooks as xlsx"),
        ("a.csv", b"PK\x03\x04", "is a workbook"),
        ("a.parquet", "junk", "not a readable Parquet"),
        ("a.csv", "", "has no tasks"),
        ("a.csv", "q,a\nx,1\n", "no header row names any of prompt, question"),
        ("a.csv", "prompt,solution\nx,1\n", "line 2: there is no column 'answer'; the columns are 'prompt', 'sol"),
        ("a.csv", "prompt,answer,Answer\nx,1,2\n", "line 1: two columns are called 'answer'"),
        ("a.csv", "prompt,answer\nWell, what?,1\n", "line 2: the cell '1' is under no header"),
        ("a.csv", 'prompt,answer\nx,1\n"open,1\ny,2\n', "line 3: a quoted cell does not end"),
        ("a.csv", "prompt,answer\nx,#N/A\n", "line 2: the answer is the spreadsheet error"),
        ("a.csv", "id,prompt,answer\n1,x,1\n1.0,y,2\n", "line 3: the id '1' is already that of line 2"),
        ("a.jsonl", '{"prompt": "x", "answer": NaN}', "line 1: 'answer' is empty"),
        ("a.jsonl", '{"prompt": "x", "answer": 1, "answer": 2}', "line 1: the key 'answer' appears twice"),
        ("a.jsonl", r'{"prompt": "\ud83d", "answer": 1}', "half of a character"),
        ("a.jsonl", '{"prompt": "x", "answer": [1, 2]}', "not one value"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "x"}], "answer": 1}', "must be the user's"),
        ("a.json", json.dumps(ROWS)[:-1], "ends before the array's closing"),
    ],
)
def test_a_bad_file_is_named_with_its_line(read, name, content, said):
    with pytest.raises(ConfigError, match=said):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", CSV + "x,,easy\n", "a.csv, line 5: 'answer' is empty"),
        ("a.csv", CSV + "Total,11,\n", "line 5: this looks like a row of totals"),
        ("a.jsonl", JSONL + '{"prompt": "x"\n' + JSONL, "line 3: this is not valid JSON"),
        ("a.jsonl", JSONL + '"x"', "line 3: a row must be a JSON object"),
        ("a.csv", CSV + "Well, what?,1,easy\n", "line 5: the cell 'easy' is under no header"),
        ("a.csv", CSV + "Total,11,-\n", "line 5: this looks like a row of totals"),
        ("a.jsonl", '{"prompt": "cut\n' + JSONL, "line 1: this is not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "<image>?", "answer": 1, "images": ["a"]}', "line 3: the model would not see"),
    ],
)
def test_a_bad_row_is_refused_alone_and_named_with_its_line(read, name, content, said):
    listed = read(name, content)
    [refused] = [task for task in listed if isinstance(task, Refused)]
    assert said in refused.cause and f"{refused.id}:" in said
    good = [{"prompt": task.prompt, "answer": task.answer, **task.info} for task in listed if task is not refused]
    assert good in (ROWS, ROWS * 2)


def test_a_refused_row_keeps_its_own_id(read):
    assert [(type(task), task.id) for task in read("a.csv", "id,prompt,answer\na,x,\nb,y,1\n")] == [
        (Refused, "a"),
        (Task, "b"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.csv", 'prompt,answer\n"    return x ",1\n  y,2\n', ["    return x ", "  y"]),
        ("a.csv", 'prompt, answer\n"  x", "1"\n', ["  x"]),
        ("a.csv", "prompt,answer\nTotal,3\nx,4\nTotal:,5\nTotal cost?,12\n", ["Total", "x", "Total:", "Total cost?"]),
        ("a.tsv", 'prompt\tanswer\n"Hi" she said\t1\n"To be, or not"\t2\n', ['"Hi" she said', '"To be, or not"']),
        ("a.tsv", 'prompt\tanswer\n"Open\t1\nA nail of 5"\t2\n', ['"Open', 'A nail of 5"']),
        ("a.tsv", 'prompt\tanswer\n"Hi"\t1\n', ['"Hi"']),
        ("a.tsv", 'prompt\tanswer\n"""Hi"" she said"\t1\n"a, b"\t2\n', ['"Hi" she said', "a, b"]),
        ("a.tsv", '"prompt"\t"answer"\n"Hi"\t1\n', ["Hi"]),
        (
            "a.csv",
            f"prompt,answer\n{TURKISH},5137\n".encode("cp1254"),
            [TURKISH],
        ),
    ],
)
def test_a_prompt_is_kept_as_written(read, name, content, prompts):
    assert [task.prompt for task in read(name, content)] == prompts


def test_a_decimal_comma_is_never_taken_for_grouping(read):
    assert [t.answer for t in read("a.tsv", "prompt\tanswer\na\t0,125\nb\t2,5\n", reward="number")] == ["0.125", "2.5"]
    assert read("a.tsv", "prompt\tanswer\na\t1.250\n", reward="number")[0].answer == "1.25"
    for name, content, said in (
        ("a.tsv", "prompt\tanswer\nb\t3\na\t1,250\n", "line 3: the answer '1,250' reads two ways"),
        ("a.tsv", "prompt\tanswer\na\t1.250\nb\t2,5\n", "line 2: the answer '1.250' reads two ways"),
        ("a.csv", 'prompt,answer\na,"1,250"\nb,"0,125"\n', "line 2: the answer '1,250' reads two ways"),
        ("a.csv", 'prompt,answer\na,"0,125"\n', 'set decimal = ","'),
    ):
        with pytest.raises(ConfigError, match=said):
            read(name, content, reward="number")


def test_verls_layout_loads_as_it_is_and_columns_may_be_nested(read, tmp_path):
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": "2+2?"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"index": 7, "answer": "It is 4.", "hints": ["add"]},
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    [task] = read("a.parquet", None, reward="number")
    assert (task.prompt, task.answer) == ((Message.of("user", "2+2?"),), "4")
    assert task.info == {key: value for key, value in row.items() if key != "prompt"}
    assert read("a.parquet", None, answer_column="reward_model.ground_truth") == [task]
    [task] = read("a.parquet", None, prompt_column="extra_info.hints.0", id_column="extra_info.index")
    assert (task.id, task.prompt) == ("7", "add")
    assert read("a.csv", 'q,r\nx,"{""a"": 4}"\n', prompt_column="q", answer_column="r.a")[0].answer == "4"
    with pytest.raises(ConfigError, match=r"no column 'reward_model\.truth'; .*'reward_model\.ground_truth'"):
        read("a.parquet", None, answer_column="reward_model.truth")


def test_a_workbook_gives_the_same_tasks_with_cells_as_written(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "Each row has a", "prompt"])
    sheet = book.create_sheet("train")
    for row in (
        ["My tasks"],
        [],
        ["Prompt", "Answer", "Level"],
        [ROWS[0]["prompt"], 4.0, "easy"],
        [],
        [ROWS[1]["prompt"], 7, "hard"],
    ):
        sheet.append(row)
    sheet["B6"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert read("a.xlsx", None) == read("clean.jsonl", JSONL)

    sheet = book.create_sheet("test")
    for answer in ("answer", 0.25, 0.1 + 0.2, 1e-7, date(2024, 1, 2), "#N/A", "=1+1"):
        sheet.append(["prompt" if answer == "answer" else " x", answer])
    sheet["B2"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ConfigError, match="the sheets 'train', 'test' all hold tasks; set `sheet`"):
        read("a.xlsx", None)
    with pytest.raises(ConfigError, match="has no sheet 'exam'; it has 'Sheet', 'train', 'test'"):
        read("a.xlsx", None, sheet="exam")
    *tasks, error, formula = read("a.xlsx", None, sheet="test")
    assert [task.prompt + task.answer for task in tasks] == [" x25%", " x0.3", " x0.0000001", " x2024-01-02"]
    assert "row 6: the answer is the spreadsheet error" in error.cause and "row 7: 'answer' is empty" in formula.cause


def test_a_declared_encoding_is_used(read):
    assert read("a.csv", "prompt,answer\nдляжизни,1\n".encode("cp1251"), encoding="cp1251")[0].prompt == "дляжизни"


def test_numeric_answers_are_read_in_the_files_own_style_or_refused(read):
    def answers_in(content, **values):
        return [task.answer for task in read("a.csv", content, reward="number", **values)]

    assert answers_in('prompt,answer\na,"1,234"\nb,$2.50\nc,1E+3\nd,1/3\n') == ["1234", "2.5", "1000", "1/3"]
    assert answers_in("prompt;answer\na;2,5\nb;1.234,5\nc;1 234\nd;2.5\n") == ["2.5", "1234.5", "1234", "2.5"]
    assert answers_in("prompt;answer\na;1.234\nb;1,234\n", decimal=",") == ["1234", "1.234"]
    with pytest.raises(ConfigError, match=r"line 2: the answer '1\.234' reads two ways; set decimal"):
        answers_in("prompt;answer\na;1.234\n")
    with pytest.raises(ConfigError, match="line 2: the answer 'four' is not a number"):
        answers_in("prompt,answer\na,four\n")


def test_ids_follow_content_and_repeated_rows_stay_distinct(read):
    first, second = JSONL.splitlines(keepends=True)
    a, b, again = read("a.jsonl", first + second + first)
    assert read("b.jsonl", second + first) == [b, a]
    assert again.id == f"{a.id}-2"


def test_columns_can_be_named_and_a_prompt_can_be_a_chat(read):
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    row = {"chat": [{"role": "system", "content": "Hi"}, {"role": "user", "content": parts}], "gold": True, "key": 7}
    [task] = read("a.jsonl", json.dumps(row), prompt_column="chat", answer_column="gold", id_column="key")
    prompt = (Message.of("system", "Hi"), Message("user", (Text("What?"), Image("data:,"))))
    assert task == Task(id="7", prompt=prompt, answer="true")


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact", "4", [" 4\n", "4.0"], ["", "4.", "It is 4"]),
        ("exact", "3.10", ["3.10"], ["3.1"]),
        ("contains", "Paris", ["It is paris."], ["Parisian", ""]),
        ("contains", "東京", ["首都は東京です"], ["京都"]),
        ("contains", "4", ["So 4.", "4.0 it is"], ["14", "4.5", "0.4", "-4", "4,000", "4.05"]),
        ("number", "1200", ["$1,200.00.", r"\boxed{1{,}200} in 3 days", "#### 1200\n5", "1.2e3"], ["1200 or 3", ""]),
        (
            "number",
            "7",
            ["14-7=7", "#### 1. Add\n7", "wait...7"],
            ["10-7", "-7", "0.7", " ".join(map(str, range(99))), "7/0"],
        ),
        ("number", "-0.5", ["-1/2", r"\boxed{-\frac{1}{2}}", "is \N{MINUS SIGN}.5"], ["0.5", "9" * 10**5, "1e999"]),
        ("number", "1200", [r"\boxed{1,\!200}", r"1\,200", r"\boxed{1200 \text{ m}^2}", "1200 cm^{3}"], ["1, 200"]),
        ("number", "2", ["2 m^3", r"\sqrt{4} = 2"], [r"\boxed{\sqrt{2}}", "5^2", r"\boxed{2\pi}", "9 m^2"]),
        ("number", "3.5", [r"\boxed{3\frac{1}{2}}"], [r"-3\frac{1}{2}", "\N{EN DASH}3.5"]),
        ("number", "123456789012", ["123,456,789,012"], ["123456789013"]),
    ],
)
def test_the_built_in_rewards(reward, answer, right, wrong):
    task = Task(id="t", prompt="", answer=answer)
    assert [reply for reply in right + wrong if getattr(answers, reward)(task, replying(reply))] == right


@pytest.mark.parametrize(("reward", "rewards"), [("contains", {"contains": 1}), ("mine.py:long", {"long": 11})])
async def test_the_configured_reward_is_the_one_that_scores(tmp_path, reward, rewards):
    (tmp_path / "mine.py").write_text("def long(task, trace):\n    return len(trace.last_reply + task.info['level'])")
    (tmp_path / "a.csv").write_text(CSV)
    table = load_taskset({"id": "table", "path": "a.csv", "reward": reward}, tmp_path, "")
    attempt = SimpleNamespace(task=next(iter_tasks(table, 0)), state={}, logs={})
    async with Scorer(tmp_path, 60) as scorer:
        assert (await scorer.score(table, attempt, replying("It is 4"))).rewards == rewards


def test_gsm8k_keeps_only_the_final_number_from_a_file_or_the_hub(read, tmp_path, monkeypatch):
    row = {"question": "How many legs have 300 cats?", "answer": "300*4=<<300*4=1200>>1200\n#### 1,200"}
    [task] = read("a.jsonl", json.dumps(row), id="gsm8k")
    assert (task.prompt, task.answer, task.info) == (row["question"], "1200", {})

    import huggingface_hub.constants

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "datasets--openai--gsm8k/snapshots" / ("a" * 40) / "main"
    snapshot.mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist([row]), snapshot / "test-00000-of-00001.parquet")
    assert read(None, None, id="gsm8k", split="test", revision="a" * 40) == [task]
    with pytest.raises(ConfigError, match=r"could not be downloaded.*set `path`"):
        read(None, None, id="gsm8k", revision="a" * 40)
