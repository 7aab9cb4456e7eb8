import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.text_files import read_lines, read_text

WESTERN = [
    "Café",
    "It costs £5",
    "Who\u2019s there?",
    "São Paulo",
    "Is 20° warm?",
    "½ + ½",
    "niño",
    "5 \xd7 3",
    "Straße",
]
PLAIN = "How many apples has Tom?,5\n" * 20_000


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.csv"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_one_accent_is_read_in_a_short_file_and_at_the_end_of_a_long_one(file, encoding):
    for text in (*(f"prompt,answer\n{each},1\n" for each in WESTERN), f"{PLAIN}Café,1\n", "Café,1\n" * 50_000):
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert read_text(file) == text


@pytest.mark.parametrize(
    "text", ["", "BM25,é", "%PDF-1.4 é", "a\x01\x02\x03", "+AGEAYgBj- \x1b$B", "# coding: latin-1\né"]
)
def test_utf_8_is_never_taken_for_something_else(file, text):
    file.write_text(text, "utf-8")
    assert read_text(file) == text


@pytest.mark.parametrize("before", ["prompt,answer\n", PLAIN], ids=["short", "long"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, мир", "cp1251"),
        ("Łódź leży w Polsce", "cp1250"),
        ("東京はどこですか", "cp932"),
        ("中国的首都是哪里", "gbk"),
        ("Café", "mac_roman"),
        ("Café", "cp850"),
    ],
)
def test_a_named_encoding_wins_and_a_guess_at_a_code_page_is_announced(file, caplog, before, text, encoding):
    file.write_bytes((before + text).encode(encoding))
    assert ("".join(read_lines(file, encoding)), caplog.text) == (before + text, "")
    try:
        list(read_lines(file, None))
    except ConfigError as error:
        said = str(error)
    else:
        said = caplog.text
    assert str(file) in said and "set `encoding`" in said


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Ağrı Dağı", "cp1254"),  # noqa: RUF001
        ("Столица России", "cp1251"),
        ("Łódź leży w Polsce", "cp1250"),
        ("日本の首都はどこですか", "cp932"),
        ("台灣最高的山是什麼", "big5"),
        ("中国的首都是哪里", "gbk"),
        ("한국의 수도는 어디입니까", "cp949"),
    ],
)
def test_the_code_pages_of_other_countries_are_recognised(file, text, encoding):
    file.write_bytes(f"prompt,answer\n{text},1\n".encode(encoding))
    assert read_text(file) == f"prompt,answer\n{text},1\n"


@pytest.mark.parametrize("named", [None, "utf-8"])
@pytest.mark.parametrize("text", WESTERN)
def test_a_stray_byte_is_named_by_its_line_and_garbles_no_other(file, text, named):
    file.write_bytes(f"{text}\n".encode() + b"caf\xe9\n")
    with pytest.raises(ConfigError, match="line 2: the text is not UTF-8"):
        list(read_lines(file, named))


def test_a_git_lfs_pointer_is_not_taken_for_its_file(file):
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ConfigError, match="git lfs pull"):
        read_text(file)
