import codecs
import os
import re
import sys
import zipfile

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.forge.docs.reading import files_in, passages, read_document
from rollout_farm.forge.item_taskset import Dropped

TEXT = "The café costs 5 €.\n\nIt is “open”."


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode("cp1252") + b"\x1a",
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace("é", "e\u0301").replace("5 ", "5\xa0").encode(),
    ],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "a.TXT").write_bytes(data)
    assert read_document(tmp_path / "a.TXT", None) == TEXT


def test_a_text_is_read_in_the_named_encoding_or_skipped(tmp_path):
    (tmp_path / "a.txt").write_bytes("Привет, мир".encode("cp1251"))
    with pytest.raises(Dropped, match="set `encoding`"):
        read_document(tmp_path / "a.txt", "utf-8")
    assert read_document(tmp_path / "a.txt", "cp1251") == "Привет, мир"


@pytest.mark.heavy
def test_pages_word_files_and_pdfs_give_their_text_alone(tmp_path):
    page = "<style>p {}</style><h1>A &amp; B</h1><p>One <b>wo</b>rd\n  more<script>x</script><table><td>1<td>2</table>"
    (tmp_path / "a.html").write_text(page)
    assert re.findall(r"[\w&]+", read_document(tmp_path / "a.html", None)) == [
        "A",
        "&",
        "B",
        "One",
        "word",
        "more",
        "1",
        "2",
    ]
    page = "<form><p>Café <a href='/far'>menu</a><img src='data:image/png;base64,AAAA'></p></form><footer>Open</footer>"
    (tmp_path / "b.html").write_bytes(page.encode("cp1252"))
    assert read_document(tmp_path / "b.html", None) == "Café menu\n\nOpen"

    with zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
        body = "<p><r><t>Sp</t></r><r><t>lit</t></r><del><r><delText>gone</delText></r></del></p><p><r><t>B</t></r></p>"
        space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
        markup = f'<document xmlns:w="{space}"><body>{body}</body></document>'
        archive.writestr("word/document.xml", re.sub("(</?)", r"\1w:", markup))
    assert read_document(tmp_path / "a.docx", None) == "Split\n\nB"

    from matplotlib.figure import Figure

    figure = Figure()
    figure.savefig(tmp_path / "scan.pdf")
    figure.text(0.1, 0.5, "The pier is 41 m long.")
    figure.savefig(tmp_path / "a.pdf")
    assert read_document(tmp_path / "a.pdf", None) == "The pier is 41 m long."
    with pytest.raises(Dropped, match="OCR"):
        read_document(tmp_path / "scan.pdf", None)


@pytest.mark.parametrize("name", ["a.pdf", "a.docx"])
def test_a_damaged_document_is_dropped(tmp_path, name):
    (tmp_path / name).write_bytes(b"%PDF-1.4 cut short")
    with pytest.raises(Dropped, match="unreadable_document"):
        read_document(tmp_path / name, None)


def test_only_a_document_that_must_be_converted_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kreuzberg", None)
    (tmp_path / "a.md").write_text(TEXT)
    assert read_document(tmp_path / "a.md", None) == TEXT
    with pytest.raises(ConfigError, match=r"a\.pdf needs .* pip install 'rollout-farm\[forge\]'"):
        read_document(tmp_path / "a.pdf", None)


def test_what_is_no_document_neither_hangs_nor_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "gone.md").symlink_to("nowhere")
    (tmp_path / "program").write_bytes(b"\x7fELF" + b"code" * 9 + b"\0")
    for name in (".env", ".git/config", "out/report.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("private")
    files = list(files_in(tmp_path, but=(tmp_path / "out").resolve()))
    assert [file.name for file in files] == ["gone.md", "pipe", "program"]
    for file in files:
        with pytest.raises(Dropped, match="unreadable_document"):
            read_document(file, None)


@pytest.mark.parametrize("text", ["One two three. " * 50, "x" * 1000, "A short paragraph.\n\n" * 40, "灯台です。" * 90])
def test_passages_are_bounded_and_lose_nothing(text):
    cut = list(passages(text, 100))
    assert max(map(len, cut)) <= 100
    assert "".join("".join(cut).split()) == "".join(text.split())
    assert {passage[-1] for passage in cut} == {text.strip()[-1]}
