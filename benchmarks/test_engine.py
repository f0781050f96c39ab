"""The engine's functions beside their peers. Those with a target of their own have their own files."""

from functools import partial

import numpy as np
import pytest
import torch

import echotorch as et
from echotorch.bench.cases.engine_functions import ENGINE_FUNCTIONS
from echotorch.bench.cases.engine_inputs import BLUR_SIGMA
from echotorch.shape.outline import compute_region_polygons, rasterise_labels
from echotorch_kernels import filters


@pytest.mark.cases(*ENGINE_FUNCTIONS)
def test_engine(run_planned, planned):
    run_planned(planned)


@pytest.mark.parametrize("peer", [None, "OpenCV"])
@pytest.mark.parametrize(("count", "side"), [(16, 256), (1, 1024)])
def test_blur_at_equal_pixel_counts(time_calls, record_figures, count, side, peer):
    cv2 = pytest.importorskip("cv2")
    images = torch.rand(count, side, side, generator=torch.Generator().manual_seed(0))

    def run_peer():
        return [cv2.GaussianBlur(image, None, BLUR_SIGMA) for image in images.numpy()]

    work = f"filters.blur, {count} of {side} x {side}"
    actual = time_calls(run_peer if peer else partial(filters.blur, images, BLUR_SIGMA), work=work, peer=peer)
    record_figures(bytes=2 * images.nbytes)
    np.testing.assert_allclose(actual[-1][8:-8, 8:-8], run_peer()[-1][8:-8, 8:-8], atol=1e-5)


@pytest.mark.parametrize("peer", [None, "OpenCV"])
def test_label_masks(time_calls, record_figures, quick, peer):
    cv2, loop, size = pytest.importorskip("cv2"), et.simulate("4ch", 1000, size=(75, 100)), (600, 800)
    beat = 8 * np.concatenate([loop.endocardium, loop.epicardium], 1, dtype=np.float32)
    shapes = torch.from_numpy(np.resize(beat, (2 if quick else 60, *beat.shape[1:])))

    def run_peer():
        masks = np.zeros((len(shapes), *size), np.uint8)
        for label, polygons in reversed(list(enumerate(compute_region_polygons(shapes, False), 1))):
            for mask, polygon in zip(masks, (16 * polygons).round().int().numpy(), strict=True):
                cv2.fillPoly(mask, [polygon], label, shift=4)
        return masks

    run_echotorch = partial(rasterise_labels, shapes, False, size)
    time_calls(run_peer if peer else run_echotorch, work="masks(), 60 frames of 600 x 800", peer=peer)
    if peer:
        record_figures(target=1)
    # OpenCV also fills the pixels that an edge touches.
    assert (run_echotorch().numpy() != run_peer()).sum() < 0.03 * (run_peer() > 0).sum()
