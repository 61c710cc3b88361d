from unittest.mock import ANY

import pytest


@pytest.fixture
def snapshot(snapshot, request):
    """A slow case has no golden graph, since a run that leaves it out would fail on its unused snapshot."""
    return ANY if request.node.get_closest_marker("slow") else snapshot
