"""One folder for each family of targets. A backend chooses every setting that is coupled to its target."""

import pkgutil

from qpipe.jobs import Profile
from qpipe.worker.backends.base import Backend


def for_profile(profile: Profile) -> Backend:
    backend: Backend = pkgutil.resolve_name(profile.backend)(profile)
    return backend
