"""Takes the arguments of the `rayspec serve` command, and deploys `build_app` on Ray Serve with them."""

import signal
from unittest import mock

from ray import serve

from rayspec.cli.main import main
from rayspec.cluster.embedded import ray_log_folder
from rayspec.cluster.session import Cluster
from rayspec.serve import build_app


def deploy(config, address, options, http_server):
    http_server.close()
    Cluster.acquire(address)
    print(f"Ray's logs are in {ray_log_folder()}", flush=True)

    serve.start(proxy_location="HeadOnly", http_options={"host": http_server.host, "port": http_server.port})
    serve.run(build_app(config.model_dump(exclude_unset=True) | options.model_dump(exclude_unset=True)))
    signal.pause()


if __name__ == "__main__":
    with mock.patch("rayspec.serve.standalone.lifecycle.run_server", deploy):
        main()
