import pytest
import torch

from echotorch.core.landmark_layout import LandmarkLayout, join_atrium
from echotorch.shape.cyclic import train_shape_model


@pytest.mark.parametrize("contour_size", [7, 25])
def test_atrium_follows_hinges_with_weights_that_fall_towards_roof(contour_size):
    layout, walls = LandmarkLayout(contour_size, has_atrium=True), torch.zeros(2 * contour_size, 2)
    shape = join_atrium(walls, torch.zeros(contour_size, 2))
    walls[0, 0], walls[contour_size - 1, 1] = 1, 1
    moved = layout.replace_ventricle(shape, walls)
    expected = (1 - 2 * torch.arange(contour_size) / contour_size).clamp(min=0)
    torch.testing.assert_close(layout.get_ventricle(moved), walls)
    torch.testing.assert_close(layout.get_atrium(moved), torch.stack([expected, expected.flip(0)], 1))


def test_long_contours_are_not_mistaken_for_an_atrium():
    cycles = torch.rand(3, 2, 80, 2, generator=torch.Generator().manual_seed(0))
    model = train_shape_model(list(cycles), [torch.tensor([0, 0.5])] * 3, False, modes=2, harmonics=1)
    assert model.layout == LandmarkLayout(40)
    assert model.layout.get_atrium(model.series) is None
