"""Holds one folder for each family of targets. A backend chooses every setting that is coupled to its target.

If a folder has a `programs.py`, the server calls its `start()` as soon as a build asks for that backend.
"""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qpipe.jobs import Profile
    from qpipe.worker.backends.base import Backend


def for_profile(profile: "Profile") -> "Backend":
    backend: Backend = pkgutil.resolve_name(profile.backend)(profile)
    return backend
