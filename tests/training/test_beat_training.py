"""The simulated curves and the training loop of the beat estimator."""

from itertools import islice

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from echotorch.segmentation.beats import BeatEstimator, load_beat_estimator
from echotorch.training.beats import compute_losses, make_batch, train_beat_estimator
from echotorch.training.volume_curves import generate_clips


@pytest.mark.parametrize("seed", [0, 1])
def test_simulated_turning_points_alternate_and_ed_is_larger(seed):
    strokes = []
    for clip in islice(generate_clips(np.random.default_rng(seed)), 300):
        assert len({len(field) for field in clip}) == 1
        assert (clip.sizes > 0).all()
        assert ((clip.validity >= 0) & (clip.validity <= 1)).all()
        extrema = np.flatnonzero(clip.location == 1)
        signs = np.diff(clip.state[extrema])
        assert np.abs(signs).tolist() == [1] * len(signs)
        is_valid = clip.validity[extrema] > 0.5
        strokes.extend((signs * np.diff(clip.sizes[extrema]))[is_valid[1:] & is_valid[:-1]])
    assert len(strokes) > 200
    assert min(strokes) > 0


def test_training_lowers_the_loss_and_writes_its_weights(tmp_path):
    batch, path = make_batch(np.random.default_rng(99)), tmp_path / "beats.safetensors"
    initial = train_beat_estimator(path, step_count=1)
    trained, reloaded = train_beat_estimator(path, step_count=12), BeatEstimator()
    reloaded.load_state_dict(load_file(path))
    with torch.no_grad():
        first, last, stored, bundled = (
            compute_losses(estimator, *batch).sum()
            for estimator in (initial, trained, reloaded, load_beat_estimator())
        )
    assert bundled < 0.5 * last
    assert stored == last < 0.8 * first
