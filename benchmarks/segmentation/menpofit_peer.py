"""menpofit's AAM, in its own environment. Each line on standard input fits one cycle and prints its error."""

import sys
import warnings

import numpy as np
from menpo.image import Image
from menpo.shape import PointCloud
from menpofit.aam import HolisticAAM, LucasKanadeAAMFitter, WibergInverseCompositional

warnings.simplefilter("ignore")
data = np.load(sys.argv[1])
images = [Image(frame[None] / 255) for frame in data["training_frames"]]
for image, shape in zip(images, data["training_shapes"], strict=True):
    image.landmarks["shape"] = PointCloud(shape[:, ::-1])
aam = HolisticAAM(images, group="shape", diagonal=100, scales=(0.5, 1))
fitter = LucasKanadeAAMFitter(aam, WibergInverseCompositional, n_shape=[3, 10], n_appearance=[30, 60])
start, frames, expected = PointCloud(data["training_shapes"].mean(0)[:, ::-1]), data["frames"], data["shapes"]
print("ready", flush=True)
for _ in sys.stdin:
    fits = [fitter.fit_from_shape(Image(frame[None] / 255), start, max_iters=[12, 12]) for frame in frames]
    actual = np.stack([fit.final_shape.points[:, ::-1] for fit in fits])
    print(np.linalg.norm(actual - expected, axis=-1).mean(), flush=True)
