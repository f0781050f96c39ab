"""The named registration methods: their settings, options and compared features."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from echotorch.core.errors import InputError
from echotorch.core.validation import check_choice, check_range
from echotorch_kernels import forces, kmeans, radon
from echotorch_kernels.demons import demons
from echotorch_kernels.schedule import Variant
from echotorch_kernels.variational import variational

MIN_IMAGE_SIDE = 16
_MIN_LEVEL_SIDE = 8
_MAX_LABEL_COUNT = 32


class RegistrationOptions(TypedDict, total=False):
    """The keywords of `register`. Lengths are in the pixels of each level; ``None`` keeps the default.

    Attributes:
        iterations: the maximum on each level.
        levels: the number of pyramid levels; 1 uses only the full resolution.
        tolerance: a pair leaves a level once its field changes by less than this in three consecutive
            iterations.
        sigma: the smoothing of the field (diffusion).
        fluid: the smoothing of each update.
        diffeomorphic: compose each update with the field, instead of adding it.
        window: the sigma of the force's window.
        stiffness: multiplies the prior of ``variational``.
        clusters: the number of k-means clusters, for ``feature-distance``.
        seed: the random seed of k-means, for ``feature-distance``.
    """

    iterations: int | None
    levels: int | None
    tolerance: float | None
    sigma: float | None
    fluid: float | None
    diffeomorphic: bool | None
    window: float | None
    stiffness: float | None
    clusters: int | None
    seed: int | None


_OPTION_RANGES: dict[str, tuple[type, float, float]] = {
    "iterations": (int, 1, 10_000),
    "levels": (int, 1, 12),
    "tolerance": (float, 0, 100),
    "sigma": (float, 0, 100),
    "fluid": (float, 0, 100),
    "diffeomorphic": (int, 0, 1),
    "window": (float, 0.5, 100),
    "stiffness": (float, 0.001, 1000),
    "clusters": (int, 1, 64),
    "seed": (int, 0, 2**63 - 1),
}


def _encode_one_hot(pair: Tensor, options: RegistrationOptions) -> Tensor:
    if len(labels := pair.unique()) > _MAX_LABEL_COUNT:
        raise InputError(
            f"method 'label' needs label images, of {_MAX_LABEL_COUNT} values at most, not {len(labels)}"
        )
    return pair.eq(labels[:, None, None]).to(pair.dtype)


def _compute_descriptor_channels(pair: Tensor, options: RegistrationOptions) -> Tensor:
    """Return the square roots of the Radon descriptors, which are linear in the grey levels."""
    return radon.descriptors(pair[:, 0] / (pair.abs().amax() + 1e-12)).sqrt()


def _compute_centroid_distances(pair: Tensor, options: RegistrationOptions) -> Tensor:
    """Return each pixel's distance to its centroid (Gondle 6.2), with shared centroids for both images."""
    points = _compute_descriptor_channels(pair, options).transpose(0, 1).flatten(1).T[None]
    clustering = kmeans.kmeans(points, options.get("clusters") or 2, options.get("seed") or 0)
    return kmeans.distances(points, clustering).view_as(pair)


class RegistrationMethod(NamedTuple):
    """The definition of a named method.

    Attributes:
        settings: the defaults, with the number of levels for a large image.
        options: the supported options besides ``iterations``, ``levels`` and ``tolerance``.
        features: converts one grey pair (2, 1, H, W) to the channels that are compared.
        run: the engine's registration function.
    """

    settings: Variant
    options: tuple[str, ...] = ("sigma", "fluid", "diffeomorphic")
    features: Callable[[Tensor, RegistrationOptions], Tensor] | None = None
    run: Callable[[Tensor, Tensor, Variant, Tensor | None], Tensor] = demons


_WINDOW_OPTIONS = ("sigma", "fluid", "diffeomorphic", "window")
_DEMONS = Variant(forces.THIRION, (30,) * 4, 2.0)
_VARIATIONAL = Variant(iterations=(1, 2, 3, 4, 4, 4, 4), tolerance=0.1, patience=1)
METHODS = {
    "variational": RegistrationMethod(_VARIATIONAL, ("stiffness",), run=variational),
    "demons": RegistrationMethod(_DEMONS),
    "symmetric": RegistrationMethod(_DEMONS._replace(force=forces.SYMMETRIC)),
    "diffeomorphic": RegistrationMethod(
        _DEMONS._replace(force=forces.SYMMETRIC, fluid=2.0, diffeomorphic=True)
    ),
    "contour": RegistrationMethod(Variant(forces.CONTOUR, (15,) * 4, 2.0, window=3.0), _WINDOW_OPTIONS),
    "label": RegistrationMethod(
        Variant(forces.LABEL, (20,) * 4, 2.0, window=3.0), _WINDOW_OPTIONS, _encode_one_hot
    ),
    "lucas-kanade": RegistrationMethod(
        Variant(forces.LUCAS_KANADE, (6,) * 4, 3.0, window=5.0), _WINDOW_OPTIONS
    ),
    "probabilistic": RegistrationMethod(
        Variant(forces.PROBABILISTIC, (6,) * 4, 3.0, window=5.0), _WINDOW_OPTIONS
    ),
    "lucas-kanade-flow": RegistrationMethod(
        Variant(forces.LUCAS_KANADE, (1,) * 4, 0, window=6.0), _WINDOW_OPTIONS
    ),
    "probabilistic-flow": RegistrationMethod(
        Variant(forces.PROBABILISTIC, (1,) * 4, 0, window=6.0), _WINDOW_OPTIONS
    ),
    "feature-distance": RegistrationMethod(
        _DEMONS, (*RegistrationMethod(_DEMONS).options, "clusters", "seed"), _compute_centroid_distances
    ),
    "feature-channels": RegistrationMethod(
        _DEMONS._replace(iterations=(10,) * 4), features=_compute_descriptor_channels
    ),
}


def _validate_options(name: str, options: RegistrationOptions) -> dict[str, Any]:
    overrides: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    supported = ("iterations", "levels", "tolerance", *METHODS[name].options)
    for key, value in overrides.items():
        if key not in supported:
            raise InputError(f"method {name!r} takes {', '.join(supported)}, and not {key}")
        kind, low, high = _OPTION_RANGES[key]
        is_flag = key == "diffeomorphic" and isinstance(value, bool)
        check_range(key, int(value) if is_flag else value, low, high, integer=kind is int)
    return {key: _OPTION_RANGES[key][0](value) for key, value in overrides.items()}


def configure_method(name: str, options: RegistrationOptions, size: torch.Size) -> RegistrationMethod:
    """Return the method ``name`` with ``options`` applied, for images of ``size`` (H, W)."""
    check_choice("method", name, METHODS)
    method, overrides = METHODS[name], _validate_options(name, options)
    if min(size) < MIN_IMAGE_SIDE:
        raise InputError(f"images need {MIN_IMAGE_SIDE} pixels a side, not {size[1]} x {size[0]}")
    max_levels, counts = (min(size) // _MIN_LEVEL_SIDE).bit_length(), method.settings.iterations
    levels = overrides.get("levels", min(len(counts), (min(size) // 12).bit_length()))
    if levels > max_levels:
        raise InputError(f"{size[1]} x {size[0]} pixels leave room for {max_levels} levels, not {levels}")
    changes = {key: value for key, value in overrides.items() if key in Variant._fields}
    if overrides.keys() & {"iterations", "tolerance"}:  # they replace the method's default stopping rule
        changes = {"tolerance": 0.0, "patience": Variant().patience} | changes
    changes["iterations"] = tuple(
        overrides.get("iterations", counts[min(level, len(counts) - 1)]) for level in range(levels)
    )
    return method._replace(settings=method.settings._replace(**changes))
