"""The frozen backbone, the reused fakes and the sketch term stay within the step's one CUDA graph."""

import pytest

from tests.mock_gpu.device import captures, launches
from tests.mock_gpu.test_capture import on_the_mock
from tests.networks import advanced, batch_for, spec_of


@pytest.mark.parametrize("preset", ["light", "light-superres"])
def test_the_light_step_is_captured(preset, backbone, capfd):
    recipe = f"discriminator.backbone={backbone}", "discriminator.backbone_size=32"
    trainer = advanced(on_the_mock(*recipe, config=preset, spec=spec_of(size=32)), 3)
    assert len(captures(capfd.readouterr().err)) == 1
    batch = batch_for(trainer)
    replay = launches(lambda: trainer.advance(*batch))
    assert replay["GRAPH"] == 1 and not replay["SYNC"]
