import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hyper_parallel.verify import UsageError
from hyper_parallel.verify.files.text import read_text


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "file"

    def read(data):
        path.write_bytes(data)
        return read_text(path, "a test")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk", "gb18030"])
@pytest.mark.parametrize("text", ["", "x\n", "中", "# 门禁\n", "x = 1\n" * 2000 + "# 用例\n"], ids=len)
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_short_and_long_files_open_as_editors_save_them(read, text, encoding, newline):
    assert read(text.replace("\n", newline).encode(encoding)) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")))
@example("# coding: gb18030\nname = '规则'")
@example("±°µ·¿")
def test_valid_utf_8_is_read_as_utf_8(read, text):
    assert read(text.encode()) == text


def test_western_windows_text_opens_and_binary_data_does_not(read):
    assert read("tolerance ± 1 °".encode("cp1252")) == "tolerance ± 1 °"
    with pytest.raises(UsageError, match="is not text"):
        read(b"\x81\x00\xff\x8d")
