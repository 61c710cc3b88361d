"""One module for each family of targets. A backend chooses every setting that is coupled to its target."""

import importlib

from qpipe.jobs import Profile
from qpipe.worker.backends.base import Backend


def for_profile(profile: Profile) -> Backend:
    module, _, name = profile.backend.partition(":")
    backend: Backend = getattr(importlib.import_module(module), name)(profile)
    return backend
