import pytest

from rayspec import ConfigError, RequestError, SamplingParams
from rayspec.config.parsing import parse_overrides, read_settings
from rayspec.config.settings import DEFAULT_DRAFT, DEFAULT_TARGET, build_config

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
        ("draft.zzz=1", "Use one of model, revision, placement"),
        ("target.threads=many", r"target.threads: .*integer.*'auto' \(got 'many'\)"),
        ("target.tensor_parallel=0", "greater than 0"),
        ("speculation.length=yes", "true and false are not allowed"),
        ("draft={model: ngram, revision: main}", "draft.revision is for a hub model"),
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
        (b"target.model: a\ntarget:\n  model: b\n", "the key target.model appears twice"),
        (b"target.model: a\ntarget: b\n", "the key target.model appears twice"),
        (b"replicas: 1\ntrace: 2024-13-45\n", "line 2: YAML takes 2024-13-45 for a timestamp.* quotes"),
        (b"replicas: 0x_\n", "line 1: YAML takes 0x_"),
        (b"target: &a\n  model: *a\n", "alias"),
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
        ({"top_p": -0.1}, "top_p: should be greater than or equal to 0"),
        ({"min_tokens": 10**30, "max_tokens": None}, "min_tokens: should be less than"),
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


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("draft.model=ngram", "needs a draft model"),
        ("speculation.overlap=ahead", "chains"),
        ("speculation.length=32", "most 31"),
    ],
)
def test_a_tree_refuses_what_it_cannot_work_with(setting, message):
    build_config(parse_overrides([setting]))
    with pytest.raises(ConfigError, match=message):
        build_config(parse_overrides(["speculation.tree=true", setting]))


def test_a_file_may_spell_keys_as_the_settings_table_does(tmp_path):
    (tmp_path / "c.yaml").write_text("target.model: owner/big\ntarget:\n  threads: 2\nspeculation.length: 3\n")
    config = build_config(read_settings(tmp_path / "c.yaml"), {"draft.model": "ngram"})
    assert (config.target_model, config.target.threads, config.speculation.length) == ("owner/big", 2, 3)


@pytest.mark.parametrize("key", ["target.gguf", "verbosity", "quantization", "target.seed"])
def test_an_unsupported_key_is_not_taken_for_a_typing_slip(key):
    with pytest.raises(ConfigError, match=f"{key}: rayspec does not support this key") as refusal:
        build_config(parse_overrides([f"{key}=1"]))
    assert "Did you mean" not in str(refusal.value)
