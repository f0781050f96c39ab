"""The weighted difference between a template and images, with its analytic derivatives (Casero, G.4).

A template's points move by a similarity (4 parameters) and by K linear modes, in the template's own
coordinates; a pose then transforms them into the image. The images lie along leading axes (B, ...), and all
images with the same batch index share their modes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from echotorch_kernels import similarity
from echotorch_kernels.compilation import compilable
from echotorch_kernels.sampling import sample


class Template(NamedTuple):
    """The expected values of each image at N points, in C channels.

    Attributes:
        points: (B, ..., 2, N), x then y.
        modes: each mode's motion of the points, (B, K, 2, N).
        mean: the expected values, (B, ..., C, N).
        precision: the weight of each squared residual, (B, ..., C, N).
        slope: the gradient of the expected values, (B, ..., 2, C, N), for the inverse compositional
            algorithm. With ``None`` the algorithm is forward additive, and images come `with_gradients`.
        textures: residual patterns that are projected out (4.53), (B, M, C, N). They are orthonormal for a
            residual that is multiplied by the square root of ``precision``.
    """

    points: Tensor
    modes: Tensor
    mean: Tensor
    precision: Tensor
    slope: Tensor | None
    textures: Tensor | None = None


def product(rows: Tensor, matrices: Tensor) -> Tensor:
    """Multiply ``rows`` (B, ..., I) by ``matrices`` (B, I, J), without expanding a matrix for each row.

    Examples:
        >>> product(torch.ones(2, 5, 7, 3), torch.ones(2, 3, 4)).shape
        torch.Size([2, 5, 7, 4])
    """
    return rows.flatten(1, -2).bmm(matrices).view(*rows.shape[:-1], matrices.shape[-1])


def displaced(template: Template, coefficients: Tensor) -> Tensor:
    """Return the template's points (B, ..., 2, N) displaced by mode ``coefficients`` (B, ..., K).

    Examples:
        >>> points, values = torch.zeros(1, 1, 2, 1), torch.ones(1, 1, 1, 1)
        >>> template = Template(points, torch.ones(1, 1, 2, 1), values, values, None)
        >>> displaced(template, torch.tensor([[[3.0]]])).flatten()
        tensor([3., 3.])
    """
    return template.points + torch.unflatten(product(coefficients, template.modes.flatten(2)), -1, (2, -1))


def sampled(images: Tensor, points: Tensor) -> Tensor:
    """Sample ``images`` (..., C, H, W) at ``points`` (..., N, 2) with border padding, as (..., C, N).

    Examples:
        >>> sampled(torch.arange(4.0).view(1, 1, 2, 2), torch.tensor([[[0.5, 0.5], [9, 9]]]))
        tensor([[[1.5000, 3.0000]]])
    """
    values = sample(images.flatten(0, -4), points.flatten(0, -3), "border")
    return values.view(*images.shape[:-2], -1)


def observe(images: Tensor, template: Template, pose: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Sample images at the posed points.

    Args:
        images: (B, ..., C, H, W), or with 3C channels from `with_gradients` if ``template.slope`` is
            ``None``.
        template: provides the gradient for the inverse compositional algorithm.
        pose: (B, ..., 4).
        points: in template coordinates, (B, ..., 2, N).

    Returns:
        The values (B, ..., C, N), and their gradient in template coordinates (B, ..., 2, C, N).

    Examples:
        >>> ones = torch.ones(1, 1, 2, 1)  # one point at (1, 1), one mode, and a slope of (1, 1)
        >>> template = Template(ones, ones, ones[:, :, :1], ones[:, :, :1], ones[..., None])
        >>> observe(torch.arange(4.0).view(1, 1, 1, 2, 2), template, torch.zeros(1, 1, 4), ones)[0]
        tensor([[[[3.]]]])
    """
    values = sampled(images, similarity.apply(pose, points.mT))
    if template.slope is not None:
        return values, template.slope
    values, gradients = values.unflatten(-2, (3, -1)).split([1, 2], -3)
    return values.squeeze(-3), (similarity.matrix(pose).mT @ gradients.flatten(-2)).view_as(gradients)


def _project_out(whitened: Tensor, textures: Tensor) -> Tensor:
    """Return the component of ``whitened`` (B, ..., C, N) orthogonal to ``textures`` (B, M, C, N)."""
    rows = textures.flatten(2)
    return whitened - product(product(whitened.flatten(-2), rows.mT), rows).view_as(whitened)


@compilable
def mismatch(
    images: Tensor, template: Template, pose: Tensor, points: Tensor, anchors: Tensor
) -> tuple[Tensor, Tensor]:
    """Return half the weighted squared residual (B, ...), and its gradient (B, ..., 4 + K).

    Args:
        images: (B, ..., C, H, W).
        template: the expected values and their weights.
        pose: (B, ..., 4).
        points: the current positions of the template's points, (B, ..., 2, N).
        anchors: the points that the similarity parameters act on, (B, ..., 2, N).

    Examples:
        >>> ones = torch.ones(1, 1, 2, 1)  # one point at (1, 1), where 1 is expected
        >>> template = Template(ones, ones, ones[:, :, :1], ones[:, :, :1], ones[..., None])
        >>> mismatch(torch.full((1, 1, 1, 2, 2), 3.0), template, torch.zeros(1, 1, 4), ones, ones)[0]
        tensor([[2.]])
    """
    values, slope = observe(images, template, pose, points)
    residual = values - template.mean
    if template.textures is None:
        weighted = residual * template.precision
    else:
        sqrt_precision = template.precision.sqrt()
        weighted = sqrt_precision * _project_out(sqrt_precision * residual, template.textures)
    force = (slope * weighted.unsqueeze(-3)).sum(-2)
    xx, xy, yx, yy = (force @ anchors.mT).flatten(-2).split(1, -1)
    mode_terms = product(force.flatten(-2), template.modes.flatten(2).mT)
    return (residual * weighted).sum((-2, -1)) / 2, torch.cat(
        [xx + yy, yx - xy, force.sum(-1), mode_terms], -1
    )


def hessian(template: Template, slope: Tensor, anchors: Tensor) -> Tensor:
    """Return the Hessian (B, ..., 4 + K, 4 + K) of `mismatch`, from its steepest-descent images (G.7).

    Args:
        template: provides the modes, weights and textures.
        slope: the image gradient from `observe`, (B, ..., 2, C, N).
        anchors: the points that the similarity parameters act on, (B, ..., 2, N).

    Examples:
        >>> ones = torch.ones(1, 1, 2, 1)  # one point and one mode
        >>> template = Template(ones, ones, ones[:, :, :1], ones[:, :, :1], ones[..., None])
        >>> hessian(template, template.slope, ones).shape
        torch.Size([1, 1, 5, 5])
    """
    along_x, along_y = (slope * template.precision.sqrt().unsqueeze(-3)).flatten(1, -4).split(1, 2)
    x, y = anchors.flatten(1, -3)[:, :, None, None].unbind(-2)
    mode_x, mode_y = template.modes[:, None, :, None].unbind(-2)
    similarity_terms = (
        torch.addcmul(x * along_x, y, along_y),
        torch.addcmul(x * along_y, y, along_x, value=-1),
    )
    mode_terms = torch.addcmul(mode_x * along_x, mode_y, along_y)
    steepest_descent = torch.cat([*similarity_terms, along_x, along_y, mode_terms], dim=2)
    if template.textures is not None:
        steepest_descent = _project_out(steepest_descent, template.textures)
    rows = steepest_descent.flatten(-2)
    return torch.unflatten(rows @ rows.mT, 1, slope.shape[1:-3])
