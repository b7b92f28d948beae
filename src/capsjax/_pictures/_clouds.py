"""Point clouds as pictures, seen from above and from one side with z upwards."""

import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from capsjax._pictures._names import shortened, text_style
from capsjax._pictures._plots import drawn, panels_for

# Its rows point to the right of the picture, to its top, and towards the viewer.
_CAMERA = np.array([[0.866, 0.5, 0], [-0.211, 0.366, 0.906], [0.453, -0.785, 0.423]])
_SIDE = 64
_AXIS_COLOURS = ("tab:red", "tab:green", "tab:blue")


def _seen(cloud: ArrayLike) -> np.ndarray:
    """The real points in the camera's axes, within a ball of radius 1, the farthest first."""
    points = np.asarray(cloud, float)[:, :3]
    points = points[np.isfinite(points).all(-1)]
    points = (points - points.mean(0)) @ _CAMERA.T
    return points[points[:, 2].argsort()] / (np.linalg.norm(points, axis=-1).max() or 1)


def cloud_images(clouds: np.ndarray) -> np.ndarray:
    """Grey images `[n, side, side, 1]`, in which nearer points are darker."""
    images = np.ones((len(clouds), _SIDE, _SIDE, 1), np.float32)
    for image, cloud in zip(images, clouds, strict=True):
        x, y, nearness = _seen(cloud).T
        rows, columns = np.round(np.stack([1 - y, 1 + x]) * (_SIDE - 1) / 2).astype(int)
        image[rows, columns, 0] = 0.4 * (1 - nearness)
    return images


def plot_rotations(
    clouds: np.ndarray, rotations: np.ndarray, activations: np.ndarray, name: str
) -> Image.Image:
    """Rotated clouds, each with the first one's x, y and z axes as a pose has rotated them."""
    figure, panels = panels_for(1, len(clouds), "", 1.6)
    figure.suptitle(
        f"The capsule of the class {shortened([name], 40)[0]} as the object turns",
        fontsize=10,
        **text_style([name]),
    )
    for axes, cloud, rotation, activation in zip(
        panels[0], clouds, rotations, activations, strict=True
    ):
        x, y, nearness = _seen(cloud).T
        axes.scatter(x, y, 2, nearness, cmap="Greys", vmin=-2, vmax=1.2, linewidths=0)
        for tip, colour in zip((_CAMERA @ rotation).T, _AXIS_COLOURS, strict=True):
            arrow = {"arrowstyle": "-|>", "color": colour, "lw": 2, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", tip[:2], (0, 0), arrowprops=arrow)
        axes.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05), aspect="equal")
        axes.set_xlabel(f"activation {activation:.3f}", fontsize=9)
    return drawn(figure)
