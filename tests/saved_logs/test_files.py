"""Encodings, compression and limits."""

import gzip
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import pytest

from rlprof_tracking.records import user_files
from rlprof_tracking.saved_logs import analyze as analysis
from rlprof_tracking.saved_logs import table

TEXT = "wrapper,cumulative_ms\nDécor,5\nBase,1\n"


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
        "# \x1b[1m\x1b[32mdone\x1b[0m\n" + TEXT,
        TEXT[:22].encode("utf-16") + TEXT[22:].encode("utf-16"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("é", "e\u0301"),
        TEXT + "\0" * 50,
        TEXT.replace("Décor", "\0\0\0Décor\0"),
    ],
)
def test_however_it_was_saved(analyze, content):
    assert analyze(content)["bottleneck"] == "Décor"


@pytest.mark.parametrize("name", ["Größe", "Récompense à l'étape", "ação", "5 €", "Schätzung"])
@pytest.mark.parametrize("rows", [0, 300])
def test_the_western_code_page_is_read_and_named(analyze, name, rows):
    text = TEXT.replace("Décor", name) + "Base,1\n" * rows
    assert analyze(text.encode("cp1252"))["bottleneck"] == name
    assert "read as Windows-1252" in analyze.warnings


@pytest.mark.parametrize(("name", "page"), [("Нормализация", "cp1251"), ("Ťažká", "cp1250"), ("環境", "cp932")])
def test_any_code_page_gives_its_figures_and_the_systems_own_its_names_too(analyze, monkeypatch, name, page):
    content = TEXT.replace("Décor", name).encode(page)
    assert [layer["overhead_ms"] for layer in analyze(content)["wrappers"]] == [4, 1]
    assert "if names look wrong" in analyze.warnings
    monkeypatch.setattr(user_files.locale, "getpreferredencoding", lambda: page)
    assert analyze(content)["bottleneck"] == name


@pytest.mark.parametrize("name", ["Lab 👩\u200d🎨 ✅", "обучение", "環境", "\x1b[32mDécor\x1b[0m"])
def test_utf_8_is_never_taken_for_a_code_page(analyze, name):
    assert (analyze(TEXT.replace("Décor", name))["bottleneck"], analyze.warnings) == (name, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_file_of_nothing_but_figures_is_text(analyze, encoding):
    assert analyze.means(("util\n" + "5\xa0%\n15\xa0%\n" * 20).encode(encoding)) == {"0": 10}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "empty"),
        (b"PK\x03\x04rest", "save the sheet as CSV"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "damaged or cut off"),
        (TEXT.encode("utf-16") + b"\x81\x98\x81", "save it as UTF-8"),
        (TEXT.encode("utf-16-le"), "save it as UTF-8"),
        (TEXT.encode("cp1252") * 20 + "Base,1\n".encode("utf-16-le"), "line 61 holds a NUL"),
        ('{"wrapper_names":\n\0\0["A"]}', "line 2 holds a NUL"),
        pytest.param("a\n" + "b" * 100_001, "line 2 is over the limit", id="long line"),
    ],
)
def test_what_is_not_text_is_named(analyze, content, message):
    assert message in analyze.error(content)


def test_a_huge_file_is_refused_unread(rlprof):
    with open("huge.json", "wb") as file:
        file.truncate(2**40)
    assert rlprof("analyze", "huge.json")[::2] == (
        2,
        "rlprof: huge.json: the content is over the limit of 512 MiB; record or cut out a shorter stretch\n",
    )


def test_unpacking_stops_at_the_limit(analyze, monkeypatch):
    monkeypatch.setattr(user_files, "MAX_BYTES", user_files.MIB)
    # Reading on would reach the cut and report that instead.
    assert "over the limit of 1 MiB" in analyze.error(gzip.compress(b" " * 4 * user_files.MIB)[:-9])


@pytest.mark.parametrize(
    ("module", "limit", "content"), [(table, "MAX_LINES", TEXT), (analysis, "MAX_CHARACTERS", {"wrapper_names": []})]
)
def test_what_is_held_whole_has_its_own_limit(analyze, monkeypatch, module, limit, content):
    monkeypatch.setattr(module, limit, 1)
    assert "over the limit" in analyze.error(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("padding", range(4))
def test_a_file_may_be_cut_into_blocks_anywhere(analyze, monkeypatch, encoding, padding):
    monkeypatch.setattr(user_files, "_BLOCK_BYTES", 64)
    text = "wrapper,cumulative_ms" + " " * padding + "\r\n" + "Outer,9\r\n" * 20 + "Récompense,5\r\n" * 50
    assert [layer["name"] for layer in analyze(text.encode(encoding))["wrappers"]] == ["Outer", "Récompense"]
    assert "line 72: cumulative_ms = 'x'" in analyze.error((text + "Base,x\r\n").encode(encoding))


def test_a_long_log_is_never_held_whole(rlprof, monkeypatch):
    monkeypatch.setattr(table, "BATCH_ROWS", 100)
    row = "2025/03/04 10:{:02}:{:02}.000, {} %, " + "x" * 5000 + "\n"
    with open("long.csv", "w") as file:
        file.write("timestamp, utilization.gpu [%], other\n")
        file.writelines(row.format(*divmod(second, 60), second % 2 * 50) for second in range(3600))
    Path("short.csv").write_text("time_s,utilization.gpu\n0,5\n1,5\n")
    rlprof("analyze", "short.csv")  # imports take memory too
    tracemalloc.start()
    try:
        out = rlprof("analyze", "long.csv")[1]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert out == "GPU 0: busy 25.0 %, idle 75.0 % over 60.0 min\n"
    assert peak < Path("long.csv").stat().st_size / 3


def test_running_out_of_memory_is_one_line(analyze, monkeypatch):
    monkeypatch.setattr(user_files.json, "loads", Mock(side_effect=MemoryError))
    assert "not enough memory" in analyze.error('{"traceEvents": []}')
