"""A real Ray on this machine that speaks to nothing but loopback."""

import contextlib
import os
import select
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil


def processes():
    return psutil.Process().children(recursive=True)


@contextlib.contextmanager
def local_ray(workers):
    """Workers inherit the environment as it is on entry."""
    assert "ray" not in sys.modules, "Ray reads some of these settings when it is imported"
    with tempfile.TemporaryDirectory(prefix="ray") as home, socket.create_server(("127.0.0.1", 0)) as trap:
        # Without this file Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Otherwise Ray trades 127.0.0.1 for the address that has a route to the internet.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        # Should another version look anything up after all, its request ends here.
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "all_proxy"], f"http://127.0.0.1:{trap.getsockname()[1]}")
        proxies["no_proxy"] = "127.0.0.1,localhost"
        with mock.patch.dict(os.environ, settings | proxies | {name.upper(): it for name, it in proxies.items()}):
            import ray

            # A node that is told it has no TPU does not ask Google's metadata address for the kind.
            hardware = {"num_cpus": workers, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
            ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=home, **hardware)
            try:
                yield ray
            finally:
                ray.shutdown()
        assert not select.select([trap], [], [], 0)[0], "Ray tried to reach the network"
