import re
import tomllib
from pathlib import Path

import ray

from rayspec.cluster import ray_internals

ROOT = Path(__file__).parents[2]


def test_one_module_holds_every_private_use_of_ray():
    private = re.compile(
        r"\bray(\.\w+)*\.(_(?!_)|experimental)|from ray(\.\w+)* import _|\._actor_id|__internal|__ray_"
    )
    users = [path.name for path in (ROOT / "rayspec").rglob("*.py") if private.search(path.read_text())]
    assert users == ["ray_internals.py"]


def test_only_the_checked_ray_is_installed_and_another_gets_a_warning(monkeypatch, caplog):
    major, minor = map(int, ray_internals.CHECKED_VERSION.split("."))
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"ray[serve]>={major}.{minor},<{major}.{minor + 1}" in dependencies
    ray_internals.warn_of_other_version()
    assert not caplog.text
    monkeypatch.setattr(ray, "__version__", "2.99.0")
    ray_internals.warn_of_other_version()
    assert "this is Ray 2.99.0" in caplog.text
