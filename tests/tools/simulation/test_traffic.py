"""A trace as users save it gives the clean file's requests, or an error that names the cause."""

import pytest

from rayspec import ConfigError
from rayspec.tools.simulation.traffic import Arrival, read_traffic

TRACE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:50.0000000,39,109\n"
)


@pytest.mark.parametrize(
    "saved",
    [
        TRACE.encode("utf-16"),
        TRACE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        b'\n"Output tokens", model ,Prompt_Tokens,arrival\n109.0,caf\xe9,39,4.5\n44,a,374,1\n,,,\n',
        b'time,input_tokens,output_tokens,note\n0,374,44,"two\nlines"\n3.5,39,109,\n',
        b"time,input_tokens,output_tokens\n0,374,44\ntime,input_tokens,output_tokens\n3.5,39,109",
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(tmp_path, saved):
    (tmp_path / "trace.csv").write_bytes(saved)
    assert read_traffic(tmp_path / "trace.csv", None) == [Arrival(0, 374, 44), Arrival(3.5, 39, 109)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no requests"),
        ("a,b,c\n1,2,3", "lacks the headings"),
        (TRACE.replace(",", ";"), "line 1 lacks the headings: it reads 'TIMESTAMP;.*not semicolons"),
        ("My trace\n" + TRACE, "line 1 lacks the headings: it reads 'My trace'.*no title"),
        ("time,arrival,input_tokens,output_tokens\n1,2,3,4", "time and arrival mean the same"),
        (TRACE + "11/12/2023,1,1", "line 4: .* is no time"),
        (TRACE + "5,1.000,1", "line 4: '1.000' is not a token count"),
        ('time,input_tokens,output_tokens,note\n0.5,396,44,"5 inch\n1,2,3,x\n', "line 2: .*close each quote"),
        ('time,input_tokens,output_tokens,note\n0,1,2,"5 inch\n1,2,3,7 inch"\n', "line 2: a quote takes in"),
        ('note,time,input_tokens,output_tokens\n"5 inch,0,1,2\n7 inch",1,2,3\n', "line 2: a quote takes in"),
        (TRACE + "0.5,1,396,44", "line 4: it has 4 cells"),
        (TRACE + "0,5,374,44", "line 4: it has 4 cells"),
        ("time,input_tokens,output_tokens,note\n1,2,3\n0,5,374,44\n", "line 2: it has 3 cells, under 4 headings"),
        ("time,input_tokens,output_tokens,note\n1,2,3,x\n0.5,1,396,44,y\n", "line 3: it has 5 cells"),
    ],
)
def test_an_ambiguous_trace_is_refused(tmp_path, text, message):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_traffic(tmp_path / "trace.csv", None)
