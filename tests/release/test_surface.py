"""The release's documented names remain. New ones may be added."""

import pytest

from tests.release.recording import SERVED, SURFACES, pinned_lines
from tests.release.served import served_surface
from tests.release.surface import surface


def test_every_released_name_signature_flag_and_setting_remains():
    assert pinned_lines(*SURFACES) - surface() == set()


@pytest.mark.slow
def test_every_released_route_answer_key_and_metric_remains(tmp_path):
    assert pinned_lines(SERVED) - served_surface(tmp_path) == set()
