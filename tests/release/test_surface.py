from tests.release.checkpoints import RECORDED
from tests.release.surface import surface


def test_every_released_name_signature_flag_and_setting_remains():
    assert set((RECORDED / "surface.txt").read_text().splitlines()) - set(surface()) == set()
