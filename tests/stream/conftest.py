import numpy as np
import pytest

import echotorch as et


@pytest.fixture(scope="session")
def beating(demo_loop):
    """pydicom's loop forwards and backwards, since its ends differ, with a white banner as burnt-in text."""
    frames = np.concatenate([demo_loop.frames, demo_loop.frames[-2:0:-1]]) // 2
    frames[:, 24:40, 95:130] = 255
    return et.Cine(frames, 0.5, np.arange(len(frames)) / 30)


@pytest.fixture(scope="session")
def played(model, beating):
    """The `Played` result of every frame of ``beating``."""
    return list(et.Player(beating, model, paced=False))
