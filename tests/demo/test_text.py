import unicodedata

import pytest

from pipeactor.demo.text import read_text

ENGLISH = "The café by the river sold bread.\nIt was a naïve plan, and the miller said so.\n"
FRENCH = "Le meunier n’était pas content.\nÇa coûte très cher : 5 € par sac, même à Noël.\n"  # noqa: RUF001
RUSSIAN = """Мельник был недоволен. Две лодки весь день возили зерно через широкую реку.
Первый лодочник грёб от города до острова, второй от острова до мельницы.
Вечером они читали записки и меняли что-нибудь одно, но только вместе.
"""
JAPANESE = """川はとても広くて、一つの船では渡れませんでした。そこで町の人は船を二つ作りました。
最初の船は町から島まで、次の船は島から向こう岸まで、小麦の袋を運びました。
夕方になると、二人はその日のメモを全部読んで、ボートを少しだけ直しました。
"""


@pytest.fixture
def read(tmp_path):
    def read(raw, encoding=None):
        (tmp_path / "my text.txt").write_bytes(raw)
        return read_text(tmp_path / "my text.txt", encoding)

    return read


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_settles_the_encoding(read, encoding, ending):
    text = read(("\ufeff" + FRENCH.replace("\n", ending)).encode(encoding))
    assert (text.utf8.decode(), text.guessed_encoding) == (FRENCH, None)


@pytest.mark.parametrize(
    ("original", "encoding"),
    [
        (ENGLISH, "latin-1"),
        (FRENCH, "cp1252"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8-r"),
        (JAPANESE, "shift-jis"),
        (JAPANESE, "euc-jp"),
        ("Only ASCII, whose UTF-16 is valid UTF-8 too.\n", "utf-16-le"),
        (RUSSIAN, "utf-16-be"),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_other_encodings_are_guessed_and_the_guess_is_reported(read, original, encoding):
    text = read(original.encode(encoding))
    assert text.utf8.decode() == original
    assert text.guessed_encoding


def test_a_named_encoding_replaces_the_guess(read):
    text = read(ENGLISH.encode("mac-roman"), "mac-roman")
    assert (text.utf8.decode(), text.guessed_encoding) == (ENGLISH, None)


def test_joined_files_decomposed_accents_and_a_dos_ending_leave_no_trace(read):
    raw = 2 * unicodedata.normalize("NFD", FRENCH).encode("utf-8-sig") + b"\x1a"
    assert read(raw).utf8.decode() == 2 * FRENCH


@pytest.mark.parametrize(
    ("raw", "encoding", "message"),
    [
        (FRENCH.encode() + b"d\xc3", None, "not valid utf-8 on line 3"),
        (FRENCH.encode("cp1252"), "ascii", "not valid ascii on line 1"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4, None, "does not look like text"),
        (b"words", "klingon", "--encoding klingon"),
        (b"words", "base64", "--encoding base64"),
    ],
    ids=["truncated", "wrong-encoding", "binary", "unknown-encoding", "not-a-text-encoding"],
)
def test_an_unreadable_file_is_refused_with_the_cause(read, raw, encoding, message):
    with pytest.raises(ValueError, match=message):
        read(raw, encoding)
