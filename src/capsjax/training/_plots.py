"""Every picture that a run makes. Figures are drawn without pyplot, so no window opens."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from capsjax._text import printable
from capsjax.training._folder import write_atomically

_MAX_CLASSES_SHOWN = 10


def _save(figure: Figure, path: Path) -> Path:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(buffer, format="png", dpi=110)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, buffer.getvalue())
    return path


def _label(axes: Any, name: str, **style: Any) -> None:
    """Put a class name above a panel, as plain text even if it holds dollar signs."""
    name = printable(name)
    short = name if len(name) <= 14 else f"{name[:13]}…"
    axes.set_title(short, fontsize=8, pad=2, parse_math=False, usetex=False, **style)


def _panels(rows: int, columns: int, title: str, side: float) -> tuple[Figure, np.ndarray]:
    figure = Figure((max(6, side * columns + 0.5), side * 1.15 * rows + 0.6), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False, usetex=False)
    panels = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    return figure, panels


def _show(axes: Any, image: Any) -> None:
    image = np.asarray(image).clip(0, 1)
    axes.imshow(image if image.shape[-1] == 3 else image[..., 0], cmap="gray", vmin=0, vmax=1)


def plot_curves(rows: Sequence[Mapping[str, Any]], path: Path) -> Path:
    """The loss and the accuracies against the step."""
    figure = Figure((9, 3.4), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    for axes, key, label, style in (
        (loss, "loss", "training", ".-" if len(rows) < 20 else "-"),
        (accuracy, "accuracy", "training", "-"),
        (accuracy, "validation_accuracy", "validation", "o-"),
    ):
        points = [row for row in rows if key in row]
        axes.plot([x["step"] for x in points], [x[key] for x in points], style, label=label, ms=4)
    loss.set(xlabel="step", title="Training loss")
    accuracy.set(xlabel="step", title="Accuracy")
    accuracy.legend(loc="lower right")
    for axes in (loss, accuracy):
        axes.grid(alpha=0.3)
    return _save(figure, path)


def plot_reconstructions(
    images: Any, drawn: Any, names: Sequence[Sequence[str]], path: Path
) -> Path:
    """Images `[n, ...]` above what the decoder draws for their predicted classes `[n, k, ...]`."""
    title = "Images, and below them the reconstruction from each predicted class"
    figure, panels = _panels(1 + drawn.shape[1], len(images), title, 1.0)
    for column, image, parts, labels in zip(panels.T, images, drawn, names, strict=True):
        _show(column[0], image)
        for axes, part, label in zip(column[1:], parts, labels, strict=True):
            _show(axes, part)
            _label(axes, label)
    return _save(figure, path)


def plot_sweeps(sweeps: np.ndarray, nudges: np.ndarray, name: str, path: Path) -> Path:
    """Reconstructions `[entries, nudges, ...]` with one pose entry changed at a time."""
    entries, count, height, width, channels = sweeps.shape
    figure, panels = _panels(1, 1, f"One pose entry changed at a time: {printable(name)}", 7.0)
    _show(axes := panels[0, 0], sweeps.swapaxes(1, 2).reshape(entries * height, -1, channels))
    axes.set_xticks((np.arange(count) + 0.5) * width, [f"{x:+.2f}" for x in nudges], fontsize=7)
    axes.set_yticks((np.arange(entries) + 0.5) * height, map(str, range(entries)), fontsize=7)
    axes.set(xlabel="change, in units of the pose's length if that exceeds 1", ylabel="pose entry")
    return _save(figure, path)


def plot_routing(
    images: Any,
    maps: np.ndarray,
    extent: Sequence[float],
    ranked: np.ndarray,
    names: Sequence[str],
    path: Path,
) -> Path:
    """Each image under the activation `[n, classes, rows, columns]` that its regions send up."""
    shown = np.sort(ranked[:, :_MAX_CLASSES_SHOWN])
    title = "Activation routed to each class (red: above the classes' mean; bold: predicted)"
    figure, panels = _panels(len(images), shown.shape[1], title, 0.9)
    for row, image, sent, classes, best in zip(
        panels, images, maps, shown, ranked[:, 0], strict=True
    ):
        excess = sent - sent.mean(0)
        limit = max(np.abs(excess).max(), 1e-4 * sent.max(), 1e-12)
        for axes, k in zip(row, classes, strict=True):
            _show(axes, 1 - 0.6 * np.asarray(image).mean(-1, keepdims=True))
            limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
            axes.imshow(excess[k], extent=extent, cmap="bwr", vmin=-limit, vmax=limit, alpha=0.6)
            axes.set(**limits)
            _label(axes, names[k], fontweight="bold" if k == best else "normal")
    return _save(figure, path)
