"""Starts Ray on this machine so that none of its traffic leaves loopback."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

LOOPBACK = "127.0.0.1"
_CLUSTER_CONFIG = "ray_bootstrap_config.yaml"


@contextmanager
def offline_environment(home: Path) -> Iterator[None]:
    """Set the environment that Ray's processes must inherit, and restore it afterwards.

    Even with usage statistics off, Ray asks the clouds' metadata services where it runs, unless it
    finds a cluster config in the home folder. So the empty folder `home` becomes that of Ray's
    processes, and must outlive them. It gets such a config, and links to all that is in the real
    home folder, where workers find their packages and credentials.
    """
    from ray._private import ray_constants

    (home / _CLUSTER_CONFIG).write_text("{}\n")
    with suppress(OSError):  # A service account may have no home folder.
        for entry in Path.home().iterdir():
            if entry.name != _CLUSTER_CONFIG:
                (home / entry.name).symlink_to(entry)
    variables = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Ray would report that reporting is off.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback only.
    }
    # Ray reads that last variable as it is imported, which in this process has already happened.
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield
