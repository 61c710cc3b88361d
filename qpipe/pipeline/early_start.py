"""Starts the worker before the driver has loaded, where a build is sure to need it."""

import os
from contextlib import suppress

from qpipe.cache import store
from qpipe.errors import QpipeError
from qpipe.host.client import SERVER
from qpipe.jobs import REMOTE_VARIABLE


def start_worker(*, cache: bool, jobs: int | None) -> None:
    if jobs == 1:
        return
    with suppress(QpipeError, OSError):  # the build is about to report it
        if not (cache and (os.environ.get(REMOTE_VARIABLE) or store.Store(store.default_folder()).home.exists())):
            SERVER.start()
