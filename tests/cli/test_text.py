import codecs
import random

import pytest

from gradkeel.cli._text import MAX_BYTES, UnusableText, read_text
from tests.cli.texts import TEXTS

WESTERN = "Le garçon a payé 5 € pour un café, près de l\u2019église où Zoë était déjà allée.\n"
ENGLISH = "The quick brown fox jumps over the lazy dog, and then it rests for a while.\n"
RUSSIAN = "Вечером мы долго гуляли по старому городу и говорили про новые книги.\n"
CHINESE = "一天下午我们一起去公园散步看到了一些很漂亮的花。\n"
JAPANESE = "今日は天気がとても良いので、友達と一緒に公園へ散歩に行きました。\n"


@pytest.mark.parametrize(
    ("line", "encoding", "mark"),
    [
        *((line, "utf-8", b"") for line in (ENGLISH, WESTERN, JAPANESE)),
        (WESTERN, "utf-8", codecs.BOM_UTF8),
        (WESTERN, "utf-16-le", codecs.BOM_UTF16_LE),
        (JAPANESE, "utf-16-be", codecs.BOM_UTF16_BE),
        (WESTERN, "utf-32-le", codecs.BOM_UTF32_LE),
        *((line, "utf-16-le", b"") for line in (ENGLISH, RUSSIAN, JAPANESE, CHINESE)),
        *((line, "utf-16-be", b"") for line in (ENGLISH, RUSSIAN, JAPANESE, CHINESE)),
        (WESTERN, "cp1252", b""),
        (ENGLISH + "\u201cQuoted\u201d \u2013 it costs £3.\n", "cp1252", b""),
        (RUSSIAN, "cp1251", b""),
        (JAPANESE, "cp932", b""),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_same_text_however_it_was_saved(tmp_path, line, encoding, mark, line_end):
    path = tmp_path / "text"
    path.write_bytes(mark + (line * 30).replace("\n", line_end).encode(encoding))
    assert read_text(path).content == line * 30


@pytest.mark.parametrize("language", TEXTS)
def test_central_european_turkish_and_baltic_texts(tmp_path, language):
    legacy_encodings, text = TEXTS[language]
    path = tmp_path / "text"
    for encoding in (*legacy_encodings, "utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        path.write_bytes((text * 3).encode(encoding))
        assert read_text(path).content == text * 3, encoding


def test_the_whole_file_decides_its_encoding(tmp_path):
    path = tmp_path / "text"
    path.write_bytes((ENGLISH * 4000 + WESTERN).encode())
    assert read_text(path) == (ENGLISH * 4000 + WESTERN, f"{path} (utf-8)")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_cut_inside_a_character(tmp_path, encoding):
    path = tmp_path / "text"
    path.write_bytes((RUSSIAN * 9 + "я").encode(encoding)[:-1])
    assert read_text(path).content == RUSSIAN * 9


def test_a_given_encoding_is_obeyed(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(RUSSIAN.encode("koi8-r"))
    assert read_text(path, "koi8-r").content == RUSSIAN
    with pytest.raises(UnusableText, match="not text in utf-8"):
        read_text(path, "utf-8")
    for name in "klingon", "base64":
        with pytest.raises(UnusableText, match=f"'{name}' is not an encoding"):
            read_text(path, name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b" \r\n\t\n", "is empty"),
        (codecs.BOM_UTF16_LE, "is empty"),
        (bytes(5000), "binary"),
        (random.Random(0).randbytes(5000), "binary|not text"),
    ],
    ids=range(5),
)
def test_files_without_text(tmp_path, data, message):
    path = tmp_path / "text"
    path.write_bytes(data)
    with pytest.raises(UnusableText, match=message):
        read_text(path)


def test_files_that_cannot_be_read(tmp_path):
    for path in tmp_path, tmp_path / "missing":
        with pytest.raises(UnusableText, match="cannot read"):
            read_text(path)
    with (tmp_path / "large").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(UnusableText, match="over the limit of 64 MiB"):
        read_text(tmp_path / "large")
