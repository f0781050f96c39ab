"""The local forces of demons (Gondle, chapters 3 and 4). Each is summed over the channels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from echotorch_kernels.fields import solve_2x2, warp
from echotorch_kernels.stencils import Weights, differences, smooth

_EPSILON = 1e-9
_DAMPING = 0.003  # the prior on a window's flow, for images of unit variance
_MAX_FLOW_PIXELS = 2.0  # the range over which a window's linearisation holds
_CONTOUR_OFFSET_PIXELS = 2.0  # from a contour to its inside and outside samples

Terms = tuple[Tensor, ...]
# A field's x and y, each (B, 1, H, W). Separate planes let a compiled step run as one loop over the pixels.
Planes = tuple[Tensor, ...]


class State(NamedTuple):
    """The inputs of a force in one iteration.

    Attributes:
        fixed: (B, C, H, W), of about unit variance.
        warped: the moving images warped by the current field, (B, C, H, W).
        weight: the weight of each pixel, (B, 1, H, W).
        window: the taps of the force's aggregation or interpolation window.
    """

    fixed: Tensor
    warped: Tensor
    weight: Tensor
    window: Weights


Push = Callable[[State, Terms], Planes]


class Force(NamedTuple):
    """A rule for updating a field.

    Attributes:
        push: computes the update from the state and the terms.
        prepare: computes the terms that are constant on a level from its fixed images.
    """

    push: Push
    prepare: Callable[[Tensor], Terms] = lambda fixed: ()


def channel_sum(values: Tensor) -> Tensor:
    """Sum ``values`` (B, C, H, W) over channels to (B, 1, H, W). A single channel is returned as it is.

    Examples:
        >>> channel_sum(torch.ones(1, 3, 1, 2))
        tensor([[[[3., 3.]]]])
    """
    return values if values.shape[1] == 1 else values.sum(1, keepdim=True)


def _sum_weighted_gradients(x: Tensor, y: Tensor, amount: Tensor) -> Planes:
    return channel_sum(x * amount), channel_sum(y * amount)


def _compute_squared_gradient(x: Tensor, y: Tensor) -> Tensor:
    return channel_sum(x * x + y * y) + _EPSILON


def _prepare_gradients(fixed: Tensor) -> Terms:
    x, y = differences(fixed)
    return x, y, _compute_squared_gradient(x, y)


def _compute_thirion_force(state: State, terms: Terms) -> Planes:
    """Return r g / (|g|^2 + r^2) for the residual r and the fixed gradient g: at most half a pixel."""
    (x, y, squared_gradient), residual = terms, state.fixed - state.warped
    if torch.compiler.is_compiling():  # recomputing is faster than loading from memory
        squared_gradient = _compute_squared_gradient(x, y)
    return _sum_weighted_gradients(
        x, y, residual * (state.weight / (squared_gradient + channel_sum(residual * residual)))
    )


def _compute_symmetric_force(state: State, terms: Terms) -> Planes:
    """Return Thirion's force for the mean of both images' gradients."""
    return _compute_thirion_force(state, _prepare_gradients((state.fixed + state.warped) / 2))


def _interpolate_force(force: Planes, demons: Tensor, window: Weights) -> Planes:
    """Return at every pixel the mean force of the demons within its window."""
    density = smooth(demons, window) + 0.01
    return tuple(smooth(plane, window) / density for plane in force)


def _prepare_contours(fixed: Tensor) -> Terms:
    """Return unit normals, half the contrast across them, and demons: gradients over twice their mean."""
    x, y = (slope.flatten(0, 1)[:, None] for slope in differences(fixed))
    magnitude = (x * x + y * y + _EPSILON**2).sqrt()
    normal = torch.cat([x, y], 1) / (magnitude + _EPSILON)
    inner, outer = (
        warp(fixed.flatten(0, 1)[:, None], k * normal, "border")
        for k in (_CONTOUR_OFFSET_PIXELS, -_CONTOUR_OFFSET_PIXELS)
    )
    demons = (magnitude > 2 * magnitude.mean((2, 3), keepdim=True)) & (inner > outer)
    terms = (*normal.split(1, 1), ((inner - outer) / 2).clamp(min=_EPSILON), demons.to(fixed.dtype))
    return tuple(term.reshape_as(fixed) for term in terms)


def _compute_contour_force(state: State, terms: Terms) -> Planes:
    """Return 3.9: a clamped ramp of the moving intensity along the normal, zero on the contour."""
    x, y, half_contrast, demons = terms
    demons = demons * state.weight
    ramp = ((state.fixed - state.warped) / half_contrast).clamp(-1, 1)
    return _interpolate_force(_sum_weighted_gradients(x, y, ramp * demons), channel_sum(demons), state.window)


def _mark_argmax(channels: Tensor) -> Tensor:
    return (channels == channels.amax(1, keepdim=True)).to(channels.dtype)


def _prepare_label_borders(fixed: Tensor) -> Terms:
    labels = _mark_argmax(fixed)
    x, y = differences(labels)
    return x, y, labels, (x.abs() + y.abs()).sign()


def _compute_label_force(state: State, terms: Terms) -> Planes:
    """Return 3.2.3 for one-hot labels: a constant force where the warped label is that across the border."""
    (x, y, labels, borders), warped_labels = terms, _mark_argmax(state.warped)
    force = _sum_weighted_gradients(
        x, y, (labels - warped_labels) * channel_sum(warped_labels * borders) * state.weight
    )
    return _interpolate_force(force, borders.amax(1, keepdim=True) * state.weight, state.window)


def _compute_moments(state: State) -> list[Tensor]:
    """Return the weighted products xx, xy, yy, xr, yr, rr of mean gradient and residual, (B, 1, H, W)."""
    (x, y), r = differences((state.fixed + state.warped) / 2), state.fixed - state.warped
    wx, wy, wr = (value * state.weight for value in (x, y, r))
    return [channel_sum(a * b) for a, b in ((wx, x), (wx, y), (wy, y), (wx, r), (wy, r), (wr, r))]


def _solve_window_flow(sums: Tensor, damping: Tensor | float) -> Planes:
    flow = solve_2x2(sums[:, 0] + damping, sums[:, 1], sums[:, 1], sums[:, 2] + damping, sums[:, 3:5])
    x, y = flow.split(1, 1)
    excess = ((x * x + y * y) / _MAX_FLOW_PIXELS**2).clamp(min=1).sqrt()
    return x / excess, y / excess


def _compute_lucas_kanade_force(state: State, terms: Terms) -> Planes:
    """Return 3.6: the least-squares flow in a window."""
    return _solve_window_flow(smooth(torch.cat(_compute_moments(state)[:5], 1), state.window), _DAMPING)


def _compute_probabilistic_force(state: State, terms: Terms) -> Planes:
    """Return 4.22: the smallest eigenvector of M + k diag(1, 1, 0), divided by its time component.

    The prior k grows with the noise, which the window's residual estimates. The result is the Lucas-Kanade
    solution with the eigenvalue subtracted from the diagonal. Newton's method on the characteristic
    polynomial converges to the eigenvalue monotonically from zero, so the system stays positive definite.
    """
    sums = smooth(torch.cat(_compute_moments(state), 1), state.window)
    xx, xy, yy, xr, yr, rr = sums.unbind(1)
    prior, eigenvalue = _DAMPING + rr, torch.zeros_like(rr)
    for _ in range(6):
        a, d, e = xx + prior - eigenvalue, yy + prior - eigenvalue, rr - eigenvalue
        minor = a * d - xy * xy
        value = e * minor - d * xr * xr + 2 * xy * xr * yr - a * yr * yr
        slope = minor + (a + d) * e - xr * xr - yr * yr
        eigenvalue = eigenvalue + (value / slope.clamp(min=_EPSILON)).clamp(min=0)
    return _solve_window_flow(sums, prior - eigenvalue)


THIRION = Force(_compute_thirion_force, _prepare_gradients)
SYMMETRIC = Force(_compute_symmetric_force)
CONTOUR = Force(_compute_contour_force, _prepare_contours)
LABEL = Force(_compute_label_force, _prepare_label_borders)
LUCAS_KANADE = Force(_compute_lucas_kanade_force)
PROBABILISTIC = Force(_compute_probabilistic_force)
