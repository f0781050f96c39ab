"""Training images and loss for the localiser, which locates the ventricle and classifies the view.

Frames are stored in polar coordinates about the probe, and resampled through a random sector. Real negative
examples are scarce, so most are synthesised from the labelled frames.
"""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from echotorch.core.cine import Cine
from echotorch.core.views import VIEWS, View, is_closed
from echotorch.features.canvas import compute_grid_centre, make_sector_grid, make_standard_axes, normalise
from echotorch.features.network import (
    APEX_DOWN,
    LOCALISER_SIZE,
    MIRRORED,
    NO_HEART,
    OTHER_VIEW,
    UNet,
    decode_localiser_votes,
)
from echotorch.preprocessing.sector import find_sector, select_evenly_spaced_frames
from echotorch.shape.pose import compute_ventricle_pose
from echotorch.training.augmentation import RandomSampler, augment_acquisition
from echotorch.training.examples import Example
from echotorch.training.optimisation import forward
from echotorch.training.synthetic_structures import generate_non_cardiac_images, paint_outflow_tract
from echotorch_kernels import similarity
from echotorch_kernels.sampling import pixel_grid, sample

_POLAR_SIZE = (112, 112)  # depths, bearings
_SECTOR_SIZE = (112, 224)  # a whole sector, upright
_TO_SECTOR = torch.tensor(
    [_SECTOR_SIZE[0] - 1.0, 0, _SECTOR_SIZE[1] / 2 - 0.5, -0.5]
)  # from the probe, in depths
_DISTILLED_VIEWS: tuple[View, View] = ("2ch", "4ch")
_FRAMES_PER_NEGATIVE = 24  # of each loop
# Images per 32 that become: a parasternal view, a ring, an outflow tract, no heart, an inverted image, and a
# real negative example.
_ALTERATION_COUNTS = 2, 1, 3, 1, 1, 2


class NegativeExample(NamedTuple):
    """A loop to decline: its frames and sector mask, uint8 (L, 2, H, W), and whether it shows a heart."""

    images: Tensor
    has_heart: bool


def build_negative_example(cine: Cine, has_heart: bool) -> NegativeExample:
    """Return frames of ``cine``, which the localiser must decline, resampled to the standard sector."""
    sector = find_sector(cine.frames).polygon
    canvas = make_sector_grid(sector, make_standard_axes(cine.aspect), _SECTOR_SIZE)
    grey = canvas.draw(
        torch.from_numpy(cine.frames[select_evenly_spaced_frames(len(cine.frames), _FRAMES_PER_NEGATIVE)]), 2
    )
    return NegativeExample(
        torch.stack([grey, canvas.rasterise_polygon(sector).expand_as(grey)], 1).byte(), has_heart
    )


class LocaliserBatch(NamedTuple):
    """Images (B, 1, H, W), ventricle poses (B, 4), and each image's class and three flags (B,)."""

    images: Tensor
    poses: Tensor
    classes: Tensor
    mirrored: Tensor
    apex_down: Tensor
    no_heart: Tensor


def _to_cartesian(bearing: Tensor, depth: Tensor) -> Tensor:
    return torch.stack([depth * bearing.sin(), depth * bearing.cos()], dim=-1)


def _to_polar(points: Tensor) -> tuple[Tensor, Tensor]:
    x, y = (axis.contiguous() for axis in points.unbind(-1))
    return torch.atan2(x, y), (x.square() + y.square()).sqrt()


def _transform_grid(pose: Tensor, points: Tensor) -> Tensor:
    return similarity.apply(pose, points.flatten(1, 2)).view_as(points)


def _reflect_coordinates(coordinates: Tensor) -> Tensor:
    """Reflect ``coordinates`` into [0, 1], so that samples outside the stored sector still show tissue."""
    return 1 - (coordinates.remainder(2) - 1).abs()


def _sample_rays(like: Tensor, sampler: RandomSampler) -> tuple[Tensor, Tensor]:
    """Return the bearing and depth (B, H, W) of each pixel, in a sector with random framing errors."""
    height, width = LOCALISER_SIZE
    # A dark sector is found too small, so it is framed too large. So is one whose top is cut off.
    cut = sampler.sample_uniform(0.1, 0.4) * sampler.sample_bernoulli(0.05)
    extent = (
        height
        * (
            sampler.sample_normal(0.03) + sampler.sample_uniform(0, 0.2) * sampler.sample_bernoulli(0.2) + cut
        ).exp()
    )
    top = (height - extent) * torch.where(cut > 0, 1, sampler.sample_uniform(0, 1)) + sampler.sample_normal(
        0.7
    )
    probe = (
        torch.stack(
            [
                width / 2
                + sampler.sample_normal(1)
                + sampler.sample_normal(6) * sampler.sample_bernoulli(0.2),
                top,
            ],
            -1,
        )
        - 0.5
    )
    return _to_polar((pixel_grid(height, width, like) - probe) / extent[..., None])


def _sample_transverse_positions(
    bearing: Tensor, depth: Tensor, sampler: RandomSampler, ring: bool
) -> Tensor:
    """Return ventricle coordinates (B, H, W, 2) that imitate a parasternal view, or an apical short axis."""
    angle = sampler.sample_sign() * (
        sampler.sample_uniform(0, math.pi) if ring else sampler.sample_uniform(0.85, 2.4)
    )
    linear_part = _to_cartesian(math.pi / 2 - angle, sampler.sample_uniform(1.1, 2.8))
    centre = _to_cartesian(sampler.sample_normal(0.15), sampler.sample_uniform(0.35, 0.65))
    pose = similarity.from_parts(linear_part, centre, torch.zeros_like(centre))[:, 0, 0]
    positions = _transform_grid(pose, _to_cartesian(bearing, depth))
    if not ring:
        return positions
    folded = torch.stack(
        [positions[..., 0], sampler.sample_uniform(-0.25, -0.05) - positions[..., 1].abs()], -1
    )
    around = _to_cartesian(
        math.pi / 2 * sampler.sample_sign(), positions.norm(dim=-1)
    ) + positions * positions.new_tensor([0, 0.6])
    return torch.where(sampler.sample_bernoulli(0.5)[..., None], folded, around)


class LocaliserTask:
    """Labelled frames in polar form, with each ventricle's pose in units of the sector's depth.

    Args:
        base: the frozen network that is being fine-tuned. Its two- versus four-chamber logit is distilled.
    """

    name, decay, measure = "localiser", 0.1, "view accuracy on augmented images"

    def __init__(
        self,
        examples: Sequence[Example],
        negatives: Sequence[NegativeExample],
        device: torch.device,
        base: UNet | None = None,
    ) -> None:
        self.base = base
        images, poses, fans, views = [], [], [], []
        column, row = (
            pixel_grid(*_POLAR_SIZE, torch.empty(0)) / (2 * compute_grid_centre(_POLAR_SIZE))
        ).unbind(-1)
        to_fan = similarity.invert(_TO_SECTOR)
        for example in examples:
            canvas = make_sector_grid(example.sector, example.axes, _SECTOR_SIZE)
            bearing, depth = _to_polar(similarity.apply(to_fan, canvas.from_input(example.sector)))
            # Just inside the sector's sides, so that their black edge is not reflected into the tissue.
            fan = 0.96 * bearing[depth > 0.5].abs().max()
            points = similarity.apply(_TO_SECTOR, _to_cartesian((2 * column - 1) * fan, 0.98 * row))
            images.append(
                sample(canvas.draw(example.frames, 2).to(device)[None], points.to(device)[None])[0].byte()
            )
            shapes = similarity.apply(to_fan, canvas.from_input(example.shapes * example.axes))
            poses.append(compute_ventricle_pose(shapes, is_closed(example.view)))
            fans += [float(fan)] * len(shapes)
            views += [VIEWS.index(example.view)] * len(shapes)
        self.images, self.poses = torch.cat(images)[:, None], torch.cat(poses).to(device)
        self.fans, self.views = torch.tensor(fans, device=device), torch.tensor(views, device=device)
        self.labelled_views: Collection[str] = {example.view for example in examples}
        self.negatives = torch.cat([each.images for each in negatives]).to(device) if negatives else None
        self.negative_has_heart = torch.tensor(
            [each.has_heart for each in negatives for _ in each.images], device=device
        )

    def __len__(self) -> int:
        return len(self.views)

    def _sample_warp(
        self, indices: Tensor, rays: tuple[Tensor, Tensor], sampler: RandomSampler
    ) -> tuple[Tensor, ...]:
        """Sample another tilt and depth setting, and in some four-chamber views a large right ventricle.

        Returns:
            The source position of each pixel (B, H, W, 2); the same without the reflected ventricle; each
            pixel's gain (B, H, W); and whether each image is warped at all, (B, 1, 1).
        """
        pose, (bearing, depth), is_warped = self.poses[indices], rays, sampler.sample_bernoulli(0.65)
        septum = _to_polar(similarity.apply(pose, pose.new_tensor([[-0.34, 0.1]])))[0][..., None]
        enlarged = (
            sampler.sample_bernoulli(0.5)
            & (self.views[indices, None, None] == VIEWS.index("4ch"))
            & is_warped
        )
        # The right side is enlarged at the expense of the left. CAMUS's sectors show little of it, so some
        # images get a reflection of the left instead, with a fainter wall and a more apical valve, like the
        # tricuspid.
        growth, is_reflected = (
            enlarged * sampler.sample_uniform(0.3, 1.2),
            enlarged & sampler.sample_bernoulli(0.45),
        )
        offset = bearing - septum - is_warped * sampler.sample_normal(0.09) - 0.3 * growth
        compression = torch.where(offset < 0, 1 - 0.5 * growth, 1 + 0.5 * growth)
        offset = offset * compression * (is_warped * sampler.sample_normal(0.12)).exp()
        depth = depth * (
            is_warped * (sampler.sample_normal(0.13) + 0.05)
        ).exp() - is_warped * sampler.sample_normal(0.03)
        elastic_offset = torch.stack([sampler.sample_field(0.01, (4, 5), LOCALISER_SIZE) for _ in "xy"], -1)
        beyond = is_reflected * (-offset / 0.15).clamp(0, 1)
        reflected = torch.where(is_reflected & (offset < 0), -offset * sampler.sample_uniform(1, 1.9), offset)
        source = _to_cartesian(septum + reflected, depth * (1 + beyond * sampler.sample_uniform(0, 0.2)))
        gain = 1 - beyond * (reflected / 0.6).clamp(0, 1) * sampler.sample_uniform(0, 0.5)
        return (
            source + elastic_offset,
            _to_cartesian(septum + offset, depth) + elastic_offset,
            gain,
            is_warped,
        )

    def make_batch(self, indices: Tensor, sampler: RandomSampler) -> LocaliserBatch:
        """Return augmented images and their targets for the stored frames ``indices`` (B,)."""
        pose, fan, classes = self.poses[indices], self.fans[indices, None, None], self.views[indices]
        bearing, depth = _sample_rays(pose, sampler)
        source, single, gain, varied = self._sample_warp(indices, (bearing, depth), sampler)
        positions = _transform_grid(similarity.invert(pose), single)
        near = (1 - positions.square().sum(-1) / 0.36).clamp(min=1e-9)
        grid = pixel_grid(*LOCALISER_SIZE, pose).flatten(0, 1)[None]
        image_poses = similarity.estimate(positions.flatten(1, 2), grid, near.flatten(1))

        ends = [end * len(indices) // 32 for end in accumulate(_ALTERATION_COUNTS, initial=0)]
        parasternal, ring, outflow, empty, inverted, negative_rows = starmap(slice, pairwise(ends))

        def make_row_sampler(rows: slice) -> RandomSampler:
            return sampler.make_subsampler(len(indices[rows]))

        apical, no_heart = classes != VIEWS.index("sax"), torch.zeros_like(indices, dtype=torch.bool)
        for rows in (parasternal,) if "sax" in self.labelled_views else (parasternal, ring):
            if rows.start == rows.stop:
                continue
            other = _transform_grid(
                pose[rows],
                _sample_transverse_positions(
                    bearing[rows], depth[rows], make_row_sampler(rows), rows is ring
                ),
            )
            source[rows] = torch.where(apical[rows, None, None, None], other, source[rows])
            classes[rows] = torch.where(apical[rows], OTHER_VIEW, classes[rows])
        angles, depths = _to_polar(source)
        stored = torch.stack(
            [_reflect_coordinates(angles / fan / 2 + 0.5), _reflect_coordinates(depths / 0.98)], -1
        )
        grey = (
            sample(self.images[indices].float(), stored * 2 * compute_grid_centre(_POLAR_SIZE).to(pose))[:, 0]
            * gain
            / 255
        )

        mirrored, apex_down = (
            sampler.sample_bernoulli(0.5).flatten(),
            sampler.sample_bernoulli(0.06).flatten(),
        )
        swapped = mirrored.clone()
        if "3ch" not in self.labelled_views and outflow.start < outflow.stop:
            rows = outflow
            vessel, side = paint_outflow_tract(
                grey[rows], positions[rows], classes[rows, None, None], make_row_sampler(rows)
            )
            grey[rows] = torch.where(apical[rows, None, None], vessel, grey[rows])
            classes[rows] = torch.where(apical[rows], VIEWS.index("3ch"), classes[rows])
            # A standard three-chamber display has its outflow on the right.
            swapped[rows] ^= apical[rows] & (side < 0).flatten()
        grey[empty], no_heart[empty] = (
            generate_non_cardiac_images(bearing[empty], depth[empty], make_row_sampler(empty)),
            True,
        )
        grey[inverted] = make_row_sampler(inverted).sample_uniform(0.7, 1) - grey[inverted]
        classes[empty] = classes[inverted] = OTHER_VIEW

        opening = torch.where(varied, sampler.sample_uniform(0.55, 0.85), fan / 0.96)
        flat = depth * bearing.cos() < sampler.sample_uniform(0.85, 1.6)
        # Where one side of a sector is dark, the outline that is found leaves it out.
        lit = (
            depth * (bearing + sampler.sample_sign() * sampler.sample_uniform(0.8, 2)).cos() < 0.55
        ) | sampler.sample_bernoulli(0.85)
        inside = (
            (bearing.abs() < opening)
            & (depth < 1)
            & (depth > sampler.sample_uniform(-0.2, 0.06))
            & flat
            & lit
        )
        if self.negatives is not None and negative_rows.start < negative_rows.stop:
            rows, count = negative_rows, len(indices[negative_rows])
            negative_indices = torch.randint(
                len(self.negatives), (count,), generator=sampler.generator, device=pose.device
            )
            points = similarity.apply(_TO_SECTOR.to(pose), single[rows].flatten(1, 2)).view_as(single[rows])
            frames, sectors = sample(self.negatives[negative_indices].float(), points).unbind(1)
            grey[rows], classes[rows], no_heart[rows] = (
                frames / 255,
                OTHER_VIEW,
                ~self.negative_has_heart[negative_indices],
            )
            inside[rows] = torch.where(
                make_row_sampler(rows).sample_bernoulli(0.5), inside[rows], sectors > 0.5
            )
        grey = augment_acquisition(grey.clamp(0, 1) * inside, bearing, depth, sampler, 0.5)
        images = normalise(grey[:, None], inside | sampler.sample_bernoulli(0.03))

        images = torch.where(mirrored[:, None, None, None], images.flip(-1), images)
        images = torch.where(apex_down[:, None, None, None], images.flip(-2), images)
        flipped = image_poses * image_poses.new_tensor([1, -1, -1, 1]) + image_poses.new_tensor(
            [0, 0, LOCALISER_SIZE[1] - 1, 0]
        )
        poses = torch.where(mirrored[:, None], flipped, image_poses)
        return LocaliserBatch(images, poses, classes, swapped, apex_down, no_heart)

    def loss(self, network: UNet, indices: Tensor, sampler: RandomSampler) -> Tensor:
        """Return the scalar loss of ``network`` on an augmented batch of the frames ``indices`` (B,)."""
        batch = self.make_batch(indices, sampler)
        maps, classes = forward(network, batch.images)
        logits, votes, cells = decode_localiser_votes(maps)
        size = similarity.scale(batch.poses)[:, None]
        cell_weights = (
            (-0.5 * ((cells - batch.poses[:, None, 2:]).norm(dim=-1) / 3).square()).clamp(min=-30).softmax(1)
        )
        error = ((votes - batch.poses[:, None]).abs().sum(-1) / size * cell_weights).sum(1)
        location_loss: Tensor = 0.3 * cross_entropy(logits, cell_weights, reduction="none") + 4 * error
        mirror_loss = binary_cross_entropy_with_logits(
            classes[:, MIRRORED], batch.mirrored.float(), reduction="none"
        )
        upright = ~batch.apex_down
        view_loss = cross_entropy(
            classes[:, :MIRRORED], batch.classes, reduction="none", label_smoothing=0.01
        )
        apex_down_loss = binary_cross_entropy_with_logits(classes[:, APEX_DOWN], batch.apex_down.float())
        no_heart_logits = classes[:, NO_HEART:]
        no_heart_targets = batch.no_heart[:, None].float().expand_as(no_heart_logits)
        no_heart_loss = binary_cross_entropy_with_logits(
            no_heart_logits, no_heart_targets, reduction="none"
        ).sum(1)
        if self.base is not None:
            two, four = (
                (classes - forward(self.base, batch.images)[1])[:, VIEWS.index(v)] for v in _DISTILLED_VIEWS
            )
            view_loss = view_loss + 0.3 * (two - four).square()
        geometry_loss = (location_loss + mirror_loss) * (batch.classes != OTHER_VIEW)
        return ((view_loss + geometry_loss) * upright + 0.5 * no_heart_loss).mean() + apex_down_loss

    def score(self, network: UNet, indices: Tensor, sampler: RandomSampler) -> Tensor:
        """Return 1 for each upright image of an augmented batch that is classified correctly, and else 0."""
        batch = self.make_batch(indices, sampler)
        named: Tensor = network(batch.images)[1][:, :MIRRORED].argmax(1)
        return (named == batch.classes)[~batch.apex_down].float()
