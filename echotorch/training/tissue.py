"""Training images and loss for the tissue network."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, binary_cross_entropy_with_logits, cross_entropy, mse_loss

from echotorch.core.views import VIEWS, is_closed
from echotorch.features.canvas import ResamplingGrid, normalise
from echotorch.features.network import OTHER_VIEW, Crop, UNet
from echotorch.motion.measures import dice
from echotorch.shape.outline import compute_region_polygons, outline
from echotorch.shape.pose import compute_ventricle_pose
from echotorch.training import synthetic_structures
from echotorch.training.augmentation import RandomSampler, add_clutter_and_dropout, augment_acquisition
from echotorch.training.examples import Example
from echotorch.training.optimisation import forward
from echotorch_kernels import similarity
from echotorch_kernels.contours import signed_distance
from echotorch_kernels.sampling import pixel_grid, sample

_OVERSAMPLING = 1.25  # stored pixels for each of the network's
_MARGIN = 32  # stored pixels around the crop, for augmentations that sample outside it
_EDGE_SOFTNESS = 0.0091  # softness of the target's edge, in long axes
_ELASTIC_STD = 3.0  # of the elastic deformation, in pixels
_DISTANCE_MAP_STRIDE = 2  # stored pixels per pixel of the distance maps
_MAX_BIAS_FIT_IMAGES, _SHIFT_PENALTY = 256, 0.01  # for `shift_edges`: its sample size and its prior
# The fraction of images that get each synthetic structure.
_OUTFLOW_FRACTION = 1 / 16
_STRUCTURE_FRACTIONS = (
    (synthetic_structures.paint_open_valve, 7 / 32),
    (synthetic_structures.paint_papillary_muscle, 4 / 32),
    (synthetic_structures.paint_colour_flow, 3 / 32),
)


def _compute_dice_loss(predicted: Tensor, targets: Tensor) -> Tensor:
    """Return 1 - Dice (B, C) in its squared form, which is minimal where maps equal their soft targets."""
    return (predicted - targets).square().sum((2, 3)) / (
        (predicted.square() + targets.square()).sum((2, 3)) + 1
    )


class TissueTask:
    """Labelled frames, stored upright around their loop's ventricle, and cropped with localiser-like errors.

    Args:
        base: the frozen network that is being fine-tuned. Its view logits, and its atrium maps where there is
            no label, are distilled.
    """

    name, decay, measure = "tissue", 0.4, "Dice"

    def __init__(
        self, examples: Sequence[Example], crop: Crop, device: torch.device, base: UNet | None = None
    ) -> None:
        height, width = (round(side * _OVERSAMPLING) + 2 * _MARGIN for side in crop.size)
        self.crop, self.base = crop, base
        self.stored = Crop((height, width), crop.axis * _OVERSAMPLING, crop.row * _OVERSAMPLING + _MARGIN)
        count, coarse = (
            sum(len(each.frames) for each in examples),
            (height // _DISTANCE_MAP_STRIDE, width // _DISTANCE_MAP_STRIDE),
        )
        self.images = torch.empty(count, 2, height, width, dtype=torch.uint8, device=device)
        self.distances = torch.full((count, 3, *coarse), -1, dtype=torch.float16, device=device)
        marks: list[Tensor] = []
        views: list[int] = []
        cells = (pixel_grid(*coarse, crop.centre) + 0.5) * _DISTANCE_MAP_STRIDE - 0.5
        points = similarity.apply(self.stored.upright, cells.flatten(0, 1)).to(device)
        for example in examples:
            closed, axes = is_closed(example.view), example.axes
            low, high = (example.sector / axes).aminmax(dim=0)
            beam = torch.stack([(low + high)[0].expand(2) / 2, torch.stack([low[1], high[1]])], dim=1)
            pose = compute_ventricle_pose(example.shapes.mean(0), closed)
            canvas = ResamplingGrid((height, width), similarity.compose(pose, self.stored.upright), axes)
            inside, upright = canvas.rasterise_polygon(example.sector).to(device), similarity.invert(pose)
            for frame, grey in enumerate(canvas.draw(example.frames).to(device)):
                shape = example.shapes[frame]
                self.images[len(views)] = torch.stack([grey.round().byte() * inside, inside])
                atria = () if example.atria is None else (outline(example.atria[frame], False),)
                for channel, polygon in enumerate((*compute_region_polygons(shape, closed), *atria)):
                    distances = signed_distance(similarity.apply(upright, polygon).to(device), points)
                    self.distances[len(views), channel] = distances.view(coarse)
                marks.append(similarity.apply(upright, torch.cat([beam, shape.chunk(2)[0][[0, -1]]])))
                views.append(VIEWS.index(example.view))
        self.beams, self.hinges = torch.stack(marks).to(device).chunk(2, dim=1)
        self.views = torch.tensor(views, device=device)
        # A short axis is known to show no atrium.
        self.has_atrial_label = (self.distances[:, 2].amax((1, 2)) > 0) | (self.views == VIEWS.index("sax"))
        self.paints_outflow = {example.view for example in examples} <= {"2ch", "4ch"}

    def __len__(self) -> int:
        return len(self.views)

    def _sample_positions(self, sampler: RandomSampler) -> Tensor:
        """Return the ventricle coordinates (B, H, W, 2) of a randomly shifted and deformed crop."""
        size = self.crop.size
        x, y = (pixel_grid(*size, self.beams) - self.crop.centre.to(self.beams)).unbind(-1)
        mirrored = sampler.sample_bernoulli(0.06)
        zoom, angle = sampler.sample_normal(0.09).exp() / self.crop.axis, sampler.sample_normal(0.08)
        # A large right ventricle flattens the left.
        stretch = (
            sampler.sample_normal(0.07) + sampler.sample_uniform(0, 0.35) * sampler.sample_bernoulli(0.1)
        ).exp()
        x = (
            x * (1 - 2.0 * mirrored) * stretch
            + sampler.sample_normal(2.5)
            + sampler.sample_field(_ELASTIC_STD, (5, 3), size)
        )
        y = y + sampler.sample_normal(3.5) + sampler.sample_field(_ELASTIC_STD, (5, 3), size)
        cos, sin = zoom * angle.cos(), zoom * angle.sin()
        return torch.stack([cos * x - sin * y, sin * x + cos * y], 1).movedim(1, -1)

    def make_batch(self, indices: Tensor, sampler: RandomSampler) -> tuple[Tensor, Tensor, Tensor]:
        """Return augmented images (B, 1, H, W), their target maps (B, 3, H / 2, W / 2), and views (B,)."""
        positions, views = self._sample_positions(sampler), self.views[indices]
        points = positions * self.stored.axis + self.stored.centre.to(positions)
        grey, inside = sample(self.images[indices].float(), points).unbind(1)
        cells, stored, grey = (
            (points + 0.5) / _DISTANCE_MAP_STRIDE - 0.5,
            self.distances[indices].float(),
            grey / 255,
        )

        apical = (views != VIEWS.index("sax"))[:, None, None]
        for paint, fraction in _STRUCTURE_FRACTIONS:
            rows, subsampler = sampler.sample_rows(fraction)
            cavity, ventricle, atrium = sample(stored[rows], cells[rows], "border").unbind(1)
            anatomy = synthetic_structures.Anatomy(
                positions[rows], cavity, ventricle, atrium, self.hinges[indices[rows]]
            )
            grey[rows] = torch.where(apical[rows], paint(grey[rows], anatomy, subsampler), grey[rows])
        if self.paints_outflow:
            rows, subsampler = sampler.sample_rows(_OUTFLOW_FRACTION)
            grey[rows] = synthetic_structures.paint_outflow_tract(
                grey[rows], positions[rows], views[rows, None, None], subsampler
            )[0]
            views[rows] = VIEWS.index("3ch")

        probe, far = self.beams[indices, :, None, None].unbind(1)
        (ray_x, ray_y), (axis_x, axis_y) = (positions - probe).unbind(-1), (far - probe).unbind(-1)
        ahead, aside = ray_x * axis_x + ray_y * axis_y, ray_x * axis_y - ray_y * axis_x
        bearing, depth = torch.atan2(aside, ahead), torch.hypot(aside, ahead) / (axis_x**2 + axis_y**2)
        cut = ((bearing - sampler.sample_normal(0.05)).abs() > sampler.sample_uniform(0.45, 0.7)) | (
            depth > sampler.sample_uniform(0.7, 1.1)
        )
        # The targets stay whole, so the maps of a ventricle whose apex is cut off run past the edge.
        apex_cut = (positions[..., 1] < sampler.sample_uniform(-0.6, -0.2)) & sampler.sample_bernoulli(0.04)
        scanned = (inside > 0.5) & ~(cut & sampler.sample_bernoulli(0.15)) & ~apex_cut
        grey = augment_acquisition(
            add_clutter_and_dropout(grey, sampler) * scanned,
            bearing,
            depth,
            sampler,
            0.3 if self.base is None else 0,
        )
        # A sector may be found too large, and a loop's statistics are not quite those of any one frame.
        images = normalise(grey[:, None], scanned | sampler.sample_bernoulli(0.04))
        images = images * sampler.sample_normal(0.04).exp()[:, None] + sampler.sample_normal(0.06)[:, None]

        distances = sample(stored, avg_pool2d(cells.movedim(-1, 1), 2).movedim(1, -1), "border")
        return images, torch.sigmoid((distances / _EDGE_SOFTNESS).clamp(-15, 15)), views

    def loss(self, network: UNet, indices: Tensor, sampler: RandomSampler) -> Tensor:
        """Return the scalar loss of ``network`` on an augmented batch of the frames ``indices`` (B,)."""
        images, targets, views = self.make_batch(indices, sampler)
        logits, classes = forward(network, images, sampler.generator)
        predicted, targets = logits.sigmoid(), targets[:, : logits.shape[1]]
        known = self.has_atrial_label[indices, None]
        if self.base is None:
            view_loss = 0.01 * cross_entropy(classes[:, :OTHER_VIEW], views, label_smoothing=0.02)
        else:
            maps, base_classes = forward(self.base, images)
            targets[:, 2:] = torch.where(known[..., None, None], targets[:, 2:], maps[:, 2:].sigmoid())
            view_loss, known = (
                0.05 * mse_loss(classes[:, :OTHER_VIEW], base_classes[:, :OTHER_VIEW]),
                torch.ones_like(known),
            )
        entropy = binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((2, 3))
        errors = entropy + _compute_dice_loss(predicted, targets)
        errors[:, 2:] *= 0.5 * known
        return errors.sum(1).mean() / 2 + view_loss

    def _predict_unaugmented(self, network: UNet, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cavity and wall logits (B, 2, H / 2, W / 2) of unaugmented images, and their labels."""
        grid = pixel_grid(*self.crop.size, self.beams).expand(len(indices), -1, -1, -1)
        points = (grid - self.crop.centre.to(grid)) * _OVERSAMPLING + self.stored.centre.to(grid)
        grey, inside = sample(self.images[indices].float(), points).unbind(1)
        distances = sample(
            self.distances[indices, :2].float(), (points + 0.5) / _DISTANCE_MAP_STRIDE - 0.5, "border"
        )
        return network(normalise(grey[:, None], inside > 0.5))[0][:, :2], avg_pool2d(distances, 2) > 0

    @torch.no_grad()
    def shift_edges(self, network: UNet) -> None:
        """Add to the logits of the cavity, and of the wall, the constant that gives the best mean Dice."""
        indices = torch.linspace(
            0, len(self) - 1, min(len(self), _MAX_BIAS_FIT_IMAGES), device=self.views.device
        ).long()
        logits, labels = self._predict_unaugmented(network.copy_for_inference(), indices)
        shifts = torch.linspace(-3, 3, 25, device=logits.device)
        # The soft Dice is smooth in the shift, and the penalty regularises it if there are few frames.
        errors = torch.stack(
            [_compute_dice_loss((2 * (logits + shift)).sigmoid(), labels.float()).mean(0) for shift in shifts]
        )
        best = shifts[(errors + _SHIFT_PENALTY / len(indices) * shifts[:, None].square()).argmin(0)]
        assert network.maps.bias is not None
        network.maps.bias.view(-1, network.zoom**2)[:2] += best[:, None]

    def score(self, network: UNet, indices: Tensor, sampler: RandomSampler) -> Tensor:
        """Return the Dice (B,) of the cavity's map on the unaugmented frames ``indices``."""
        logits, labels = self._predict_unaugmented(network, indices)
        return dice(logits[:, 0] > 0, labels[:, 0])
