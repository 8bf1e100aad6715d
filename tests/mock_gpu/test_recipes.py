"""The burn-in, ADA's pipeline and power-function averages stay within the step's one CUDA graph."""

import pytest

from tests.mock_gpu.device import captures, launches
from tests.mock_gpu.test_capture import on_the_mock
from tests.networks import advanced, batch_for
from tests.training.test_schedules import SHORT_BURN_IN


@pytest.mark.parametrize("more", ["run.deterministic=true", "run.precision=fp16"])
def test_all_that_moves_is_captured(more, capfd):
    recipe = (
        *SHORT_BURN_IN,
        "augment.policy=ada",
        "augment.probability=0.5",
        "augment.paired=true",
        "train.ema_widths=0.05,0.1",
    )
    trainer = advanced(on_the_mock(*recipe, more), 3)
    assert len(captures(capfd.readouterr().err)) == 1
    batch = batch_for(trainer)
    replay = launches(lambda: trainer.advance(*batch))
    assert replay["GRAPH"] == 1 and not replay["SYNC"]
