import json

import pytest

from rayspec import ConfigError
from rayspec.config.settings import build_config
from rayspec.tools.simulation.hardware import estimated
from rayspec.tools.simulation.profile import read_profile
from rayspec.tools.simulation.traffic import Arrival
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
