import io
import json

import pytest

from rayspec import ConfigError
from rayspec.files.records import read_records

VALUES = [{"prompt": 'a "quoted" ], {\\'}, {"prompt": "你好\u2028🙂" * 20_000}, {"prompt": [1, 2]}]
LINES = "\n".join(json.dumps(value, ensure_ascii=False) for value in VALUES)
FORMS = {
    "lines": LINES,
    "crlf and blank lines": "\r\n" + LINES.replace("\n", "\r\n \r\n") + "\r\n",
    "joined files": LINES.replace("\n", "\n\ufeff"),
    "array": json.dumps(VALUES),
    "indented array": "\n" + json.dumps(VALUES, indent=2, ensure_ascii=False) + "\n",
}


def read(content):
    return list(read_records(io.BytesIO(content), "f"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
def test_every_form_gives_the_same_records(form, encoding):
    assert [record.value for record in read(FORMS[form].encode(encoding))] == VALUES


def test_a_bad_line_has_its_number_and_the_rest_go_on():
    records = read(b'{"a": 1}\n\n{broken\n"text"\n{"a": "caf\xe9"}\n' + b"[" * 100_000 + b'\n{"a": 2}')
    assert [(record.line, record.error is None) for record in records] == [
        *[(1, True), (3, False), (4, False), (5, False), (6, False), (7, True)]
    ]


def test_array_elements_have_their_line_numbers():
    assert [record.line for record in read(b'[\n {"a":\n 1},\n\n {"a": 2}\n]')] == [2, 5]


@pytest.mark.parametrize(
    "content",
    [b'[{"a": 1},\n{"a": "unfinished', b'[{"a": 1}]\n[{"a": 2}]', b'[{"a": 1},\n{"a": 1 2}]', b'[{"a": 1}\n{"a": 2}]'],
)
def test_an_array_with_a_syntax_error_is_refused_with_its_line(content):
    with pytest.raises(ConfigError, match=r"JSON array.*line 2"):
        read(content)


def test_an_array_reads_as_its_elements_would_on_lines():
    good = [b'{"a": NaN, "b": -Infinity}', b'{"seed": 18446744073709551615, "p": 0.1}', b'{"a": "\\ud800"}']
    elements = [*good, b'{"a": "caf\xe9"}', b"3", b'{"a": [{"b": "]"}]}']
    array = read(b"[" + b",\n".join(elements) + b"\n]\x1a")
    assert repr(array) == repr(read(b"\n".join(elements)))
    assert [each.error is None for each in array] == [True, True, True, False, False, True]


def test_a_binary_file_is_said_not_to_be_text():
    (record,) = read(b"PAR1\x15\x04\x15\xe0")
    assert "export a binary file as JSON Lines" in record.error
    with pytest.raises(ConfigError, match="f is not text in UTF-8, UTF-16 or UTF-32"):
        read('{"a": 1}'.encode("utf-16")[:-1])
