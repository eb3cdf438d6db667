"""`~` means the user's home in every path of the settings."""

import pytest

from rayspec import ModelError
from rayspec.config.parsing import read_settings
from rayspec.config.settings import build_config
from rayspec.models.hub.locate import locate, locate_adapter
from rayspec.models.specs.length_file import find_length_head


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def test_a_file_of_settings_and_the_files_that_it_names_can_be_in_the_home(tmp_path):
    (tmp_path / "engine.yaml").write_text("trace: ~/trace.json\ntarget: {chat_template: ~/chat.jinja}\n")
    config = build_config(read_settings("~/engine.yaml"))
    assert config.trace == str(tmp_path / "trace.json")
    assert config.target.chat_template == str(tmp_path / "chat.jinja")


@pytest.mark.parametrize("find", [locate, locate_adapter, lambda name: find_length_head(name, None, None)])
def test_the_home_of_a_user_who_does_not_exist_is_a_named_error(find):
    with pytest.raises(ModelError, match="~nobody-at-all"):
        find("~nobody-at-all/model")
