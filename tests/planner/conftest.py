import pytest

from meshloom._planner.targets import find as targets
from meshloom._planner.targets.chips import Chip, Rates


@pytest.fixture
def links(monkeypatch):
    """Gives the local devices known rates, so that what a search finds does not depend on this machine."""

    def set_rate(link_bandwidth, hop_seconds=1e-5):
        chip = Chip(2**34, 50e9, 20e9, link_bandwidth, hop_seconds, "a test")
        monkeypatch.setattr(targets, "measure", lambda devices: Rates(chip, {}, 1e-6))
        monkeypatch.setattr(targets, "measure_jumps", lambda devices: (2e-9, 4e-8, 4e-10))

    set_rate(1e9)
    return set_rate
