import pytest

from rayspec import ConfigError, RequestError, SamplingParams
from rayspec.config import DEFAULT_DRAFT, DEFAULT_TARGET, build_config
from rayspec.settings_text import parse_overrides, read_settings

TEXT = "# café\ntarget:\n  model: owner/big\n\n  tensor_parallel: 2\nspeculation:\n  length: 010\nreward:\n"


def test_later_layers_override_key_by_key():
    config = build_config(
        {"target": {"model": "a", "threads": 2}}, {"target": "b"}, parse_overrides(["draft.model=none"])
    )
    assert (config.target_model, config.target.threads, config.draft_model) == ("b", 2, "none")


def test_the_default_pair_applies_only_without_a_target():
    assert (build_config().target_model, build_config().draft_model) == (DEFAULT_TARGET, DEFAULT_DRAFT)
    assert build_config({"target": "other"}).draft_model != DEFAULT_DRAFT


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("speculation.lenght=3", "Did you mean speculation.length"),
        ("tensor_parallel=2", "Did you mean target.tensor_parallel"),
        ("target.tensor_parallel_size=2", "Did you mean target.tensor_parallel"),
        ("draft.zzz=1", "Use one of model, placement"),
        ("target.threads=many", r"target.threads: .*integer.*'auto' \(got 'many'\)"),
        ("target.tensor_parallel=0", "greater than 0"),
        ("speculation.length=yes", "true and false are not allowed"),
        ("speculation.length", "Write it like"),
        ("reward.threshold=0.5", "threshold needs a reward"),
        ("reward={model: target, function: a}", "either model or function"),
    ],
)
def test_a_wrong_setting_says_what_to_change(setting, message):
    with pytest.raises(ConfigError, match=message):
        build_config(parse_overrides([setting]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_config_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "c.yaml").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    config = build_config(read_settings(tmp_path / "c.yaml"))
    assert (config.target_model, config.target.tensor_parallel, config.speculation.length) == ("owner/big", 2, 10)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"target:\n  model: a\ntarget:\n  threads: 1\n", "line 3: the key target appears twice"),
        (b"target:\n\tmodel: a\n", "not tabs"),
        (b"- a\n", "one YAML mapping"),
        (b"replicas: 1\n---\nreplicas: 1\n", "one YAML mapping"),
        (b"target:\n  model: caf\xe9\n", "Save it as UTF-8"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_settings(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"temperature": float("nan")}, "finite"),
        ({"top_p": 0}, "top_p: should be greater than 0"),
        ({"stop": [""]}, "stop"),
        ({"min_tokens": 9, "max_tokens": 3}, "raise max_tokens"),
    ],
)
def test_wrong_sampling_parameters_are_named(values, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**values)


@pytest.mark.parametrize("setting", ["draft.model=ngram", "speculation.overlap=ahead", "prefill_replicas=1"])
def test_a_reward_refuses_what_it_cannot_work_with(setting):
    with pytest.raises(ConfigError, match="eward-guided decoding"):
        build_config(parse_overrides(["reward.model=target", setting]))
