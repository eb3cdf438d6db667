import json

import pytest

from rayspec import ConfigError
from rayspec.config.settings import build_config
from rayspec.tools.simulation.hardware import estimated
from rayspec.tools.simulation.profile import read_profile
from rayspec.tools.simulation.traffic import Arrival, read_traffic
from tests.support.commands import invoke, run
from tests.support.simulated import profile, simulate

TRACE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:50.0000000,39,109\n"
)


def test_plain_decoding_takes_the_time_that_arithmetic_gives():
    (timing,) = simulate(profile(target=(0.1, 1e-9)), "draft.model=none", arrivals=[Arrival(0, 300, 50)]).timings
    assert (timing.first_token, timing.finished) == pytest.approx((0.2, 0.2 + 49 * 0.1))  # two prompt chunks


def test_a_decode_replica_does_not_prefill_again():
    settings = "draft.model=none", "prefill_replicas=1"
    (timing,) = simulate(profile(target=(0.1, 1e-9)), *settings, arrivals=[Arrival(0, 1000, 50)]).timings
    assert timing.finished - timing.first_token == pytest.approx(49 * 0.1 + 0.5e-3)  # steps and the copy of its KV


@pytest.mark.parametrize(
    "saved",
    [
        TRACE.encode("utf-16"),
        TRACE.replace(",", ";").replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        b'My trace\n"Output tokens", model ,Prompt_Tokens,arrival\n109.0,a,39,4.5\n44,a,374,1\n,,,\n',
        b'time,input_tokens,output_tokens,note\n0,374,44,"two\nlines"\n3.5,39,109\n',
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(tmp_path, saved):
    (tmp_path / "trace.csv").write_bytes(saved)
    assert read_traffic(tmp_path / "trace.csv", None) == [Arrival(0, 374, 44), Arrival(3.5, 39, 109)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,2,3", "lacks the headings"),
        (TRACE + "11/12/2023,1,1", "line 4: .* is no time"),
        (TRACE + "5,1.000,1", "line 4"),
        ('time,input_tokens,output_tokens,note\n0.5,396,44,"5 inch\n1,2,3,x\n', "line 2: a quote takes in"),
        ('time,input_tokens,output_tokens,note\n0,1,2,"5 inch\n1,2,3,7 inch"\n', "line 2: a quote takes in"),
        (TRACE + "0.5,1,396,44", "line 4: it has 4 cells"),
        (TRACE + "0,5,374,44", "line 4: it has 4 cells"),
        ("time,input_tokens,output_tokens,note\n1,2,3\n0,5,374,44\n", "line 3: it has 4 cells, and line 2 has 3"),
        ("time,input_tokens,output_tokens,note\n1,2,3,x\n0.5,1,396,44,y\n", "line 3: it has 5 cells"),
    ],
)
def test_an_ambiguous_trace_is_refused(tmp_path, text, message):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_traffic(tmp_path / "trace.csv", None)


def test_adapters_are_refused(tmp_path):
    (tmp_path / "trace.csv").write_text(TRACE)
    with pytest.raises(ConfigError, match="Remove the lora settings"):
        invoke("simulate", tmp_path / "trace.csv", "--gpu", "H100", "--set", "lora.sql=folder")


def test_a_profile_of_a_later_version_is_refused(tmp_path):
    (tmp_path / "profile.json").write_text(json.dumps(profile().model_dump() | {"version": 2}))
    with pytest.raises(ConfigError, match="version"):
        read_profile(tmp_path / "profile.json")


@pytest.mark.slow
def test_the_command_names_the_fewest_devices_and_draws_them(tmp_path):
    (tmp_path / "trace.csv").write_text(
        "time,prompt_tokens,output_tokens\n" + "".join(f"{2 * n},100,100\n" for n in range(60))
    )
    (tmp_path / "profile.json").write_text(profile().model_dump_json())
    files = "--profile", "profile.json", "--plot", "plot.svg", "--output", "rows.json", "--trace", "jobs.json"
    for _ in range(2):  # its own files may be replaced
        result = run("simulate", "trace.csv", *files, "--replicas", "1,4", "--per-token", 0.07, cwd=tmp_path)
        assert "4 target and 0 draft (colocated)" in result.stdout, result.stdout + result.stderr
    assert "Best pool for 4 replicas: draft.replicas=" in result.stdout
    assert len(json.loads((tmp_path / "rows.json").read_text())["results"]) == 9
    assert "Simulated" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_a_data_sheet_gives_a_large_models_decoding_speed(tmp_path):
    (tmp_path / "trace.csv").write_text("time,prompt_tokens,output_tokens\n0,10,500\n")
    model = (
        "--target",
        "examples/models/qwen3-32b",
        "--variant",
        "plain: draft.model=none",
        "--output",
        tmp_path / "rows.json",
    )
    assert "does not fit" in run("simulate", tmp_path / "trace.csv", "--gpu", "L40", *model).stderr
    assert (
        run("simulate", tmp_path / "trace.csv", "--gpu", "L40", *model, "--set", "target.tensor_parallel=4").returncode
        == 0
    )
    roofline = 4 * 864e9 / (2 * 32e9)
    assert 0.6 * roofline < json.loads((tmp_path / "rows.json").read_text())["results"][0]["throughput"] < roofline


def test_a_dedicated_drafter_leaves_the_target_its_whole_cache():
    target = {"target.model": "examples/models/qwen3-32b", "target.tensor_parallel": 4}
    drafter = {"draft.model": "examples/models/qwen3-1.7b", "draft.placement": "dedicated"}
    plain, dedicated = (
        estimated("L40", 0.75, build_config(target | each)) for each in ({"draft.model": "none"}, drafter)
    )
    assert dedicated.draft_blocks < dedicated.blocks == plain.blocks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "pool"),
    [
        (("--config", "actors/qwen3-32b-pool.yaml"), 1),
        (("--set", "draft.placement=pool"), 1),
        (("--set", "draft.replicas=2", "--set", "draft.accelerator_type=A100", "--replicas", 2), 2),
    ],
)
def test_settings_with_a_pool_are_compared_with_every_other_placement(tmp_path, options, pool):
    (tmp_path / "trace.csv").write_text(TRACE)
    models = "--target", "examples/models/qwen3-32b", "--draft", "examples/models/qwen3-1.7b"
    common = "--gpu", "H100", *models, "--output", tmp_path / "rows.json"
    invoke("simulate", tmp_path / "trace.csv", *common, *options)
    plain, colocated, dedicated, pooled = json.loads((tmp_path / "rows.json").read_text())["results"]
    assert [each["draft_devices"] for each in (plain, colocated, dedicated, pooled)] == [0, 0, plain["replicas"], pool]
