import numpy as np
import pytest
import torch

from echotorch.features.canvas import ResamplingGrid, normalise
from echotorch_kernels.sampling import pixel_grid


@pytest.mark.parametrize("axes", [(1.0, 1.0), (-1.0, 2.0), (1.0, -2 / 3)])
@pytest.mark.parametrize("zoom", [0.7, 3.0])
@pytest.mark.parametrize("oversampling", [1, 2])
def test_canvas_samples_the_frame_at_its_grid_points(axes, zoom, oversampling):
    ramps, axes = pixel_grid(230, 250, torch.empty(0)).permute(2, 0, 1).byte(), torch.tensor(axes)
    corner = torch.tensor([120.0, 110]) / axes
    canvas = ResamplingGrid((12, 16), torch.tensor([zoom - 1, 0.3, *corner]), axes)
    points = canvas.to_input(pixel_grid(12, 16, corner))
    np.testing.assert_allclose(canvas.draw(ramps, oversampling).permute(1, 2, 0), points, atol=1e-3)
    np.testing.assert_allclose(canvas.from_input(points), pixel_grid(12, 16, corner), atol=1e-3)


def test_canvas_is_zero_outside_the_frame():
    resampled = ResamplingGrid((8, 8), torch.tensor([0.0, 0, -3, 6]), torch.ones(2)).draw(
        torch.ones(1, 10, 10).byte()
    )
    assert resampled[0, :4, 3:].eq(1).all()
    assert resampled.sum() == 4 * 5


def test_normalisation_uses_the_whole_loop_inside_the_sector():
    images = (
        torch.rand(3, 8, 9, generator=torch.Generator().manual_seed(0)) + torch.arange(3.0)[:, None, None]
    )
    inside = torch.arange(9).expand(8, 9) < 5
    expected = (images[:, inside] - images[:, inside].mean()) / images[:, inside].std(correction=0)
    np.testing.assert_allclose(normalise(40 * images + 7, inside)[:, inside], expected, atol=1e-5)
