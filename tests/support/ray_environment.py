"""The environment of a whole Ray cluster that a test starts."""

import os
import site
from pathlib import Path

from rayspec.cluster.embedded import embedded_environment


def loopback_environment(home):
    """Keep the cluster on loopback. Unlike the embedded Ray, it runs the dashboard's head.

    That process asks cloud metadata addresses where it runs, unless a file in its home tells it.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    in_the_users_home = {
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": os.environ.get("HF_HOME") or str(cache / "huggingface"),
        "TRITON_HOME": os.environ.get("TRITON_HOME") or str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return embedded_environment(home) | in_the_users_home | {"HOME": str(home)}
