import pytest

from pipeactor.demo.text import read_text

TEXT = "Ça coûte très cher :\n5 € par sac.\n"


@pytest.fixture
def read(tmp_path):
    def read(raw, encoding=None):
        (tmp_path / "my text.txt").write_bytes(raw)
        return read_text(tmp_path / "my text.txt", encoding).decode()

    return read


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_utf_8_is_read_with_or_without_a_byte_order_mark(read, mark, ending):
    assert read((mark + TEXT.replace("\n", ending)).encode()) == TEXT


@pytest.mark.parametrize(
    ("saved_as", "named"), [("cp1252", "cp1252"), ("utf-16", "utf-16"), ("utf-8-sig", "utf-8")]
)
def test_a_named_encoding_is_used(read, saved_as, named):
    assert read(TEXT.encode(saved_as), named) == TEXT


@pytest.mark.parametrize(
    ("raw", "encoding"),
    [
        (TEXT.encode("cp1252"), None),
        (TEXT.encode("utf-16"), None),
        ("ASCII, whose UTF-16 is valid UTF-8".encode("utf-16-le"), None),
        (TEXT.encode() + b"\xc3", None),
        (TEXT.encode(), "ascii"),
    ],
    ids=["cp1252", "utf-16", "utf-16-unmarked", "truncated", "wrongly-named"],
)
def test_other_bytes_give_an_error_that_names_the_file(read, raw, encoding):
    with pytest.raises(ValueError, match=r"my text\.txt is not .* give its --encoding"):
        read(raw, encoding)


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(read, encoding):
    with pytest.raises(ValueError, match=f"--encoding {encoding}"):
        read(b"words", encoding)
