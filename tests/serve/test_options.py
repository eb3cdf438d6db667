import pytest

from rayspec import ConfigError
from rayspec.serve.options import read_options

ORIGINS = ["https://a.example.com", "http://[::1]:3000"]


@pytest.mark.parametrize(
    "given",
    [
        ORIGINS,
        ",".join(ORIGINS),
        ['["https://a.example.com", "http://[::1]:3000"]'],
        ["HTTPS://A.example.com/", ORIGINS[1]],
    ],
)
def test_origins_as_people_type_them(given):
    assert read_options({"allowed_origins": given}).allowed_origins == ORIGINS


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"allowed_origins": "a.example.com"}, "is no origin"),
        ({"allowed_origins": "https://a.example.com/chat"}, "is no origin"),
        ({"allowed_origins": "https://*.example.com"}, "is no origin"),
        ({"log_level": "loud"}, "log_level: .*'debug'"),
        ({"metric_prefix": "my app"}, "metric_prefix"),
        ({"reasoning_parser": "qwen"}, "no reasoning parser 'qwen'.*qwen3"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_starts(given, words):
    with pytest.raises(ConfigError, match=words):
        read_options(given)


def test_api_keys_are_one_or_many_and_the_variable_has_one_on_each_line(monkeypatch):
    monkeypatch.setenv("RAYSPEC_API_KEY", "a, b\nc\n")
    assert read_options({}).api_key == ["a, b", "c"]
    assert read_options({"api_key": "d"}).api_key == ["d"]
    assert read_options({"api_key": ["d", "e"]}).api_key == ["d", "e"]
    with pytest.raises(ConfigError, match="api_key"):
        read_options({"api_key": []})
