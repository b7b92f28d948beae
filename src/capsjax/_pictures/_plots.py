"""Every picture that a run makes. Figures are drawn without pyplot, so no window opens."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from capsjax._pictures._names import shortened, text_style
from capsjax.data import Split
from capsjax.data._masks import Masks

_MAX_CLASSES_SHOWN = 10
_MAX_ROWS, _MAX_TRACES = 30, 4
_COLOURS = np.array(colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)]))[:, :3]


def drawn(figure: Figure) -> Image.Image:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight")
    return Image.open(buffer).convert("RGB")


def _titles(names: Sequence[str]) -> Callable[..., None]:
    """A function that puts a class's name above a panel."""
    short = shortened(names, 14)
    style = text_style(names)
    return lambda axes, k, **more: axes.set_title(short[k], fontsize=8, pad=2, **style, **more)


def panels_for(rows: int, columns: int, title: str, side: float) -> tuple[Figure, np.ndarray]:
    figure = Figure((max(6, side * columns + 0.5), side * 1.15 * rows + 0.6), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False, usetex=False)
    panels = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    return figure, panels


def _as_picture(image: np.ndarray) -> np.ndarray:
    """Colours or one grey channel, from 0 to 1. Values beyond that are stretched to fit."""
    image = image if image.shape[-1] == 3 else image[..., :1]
    low = np.nanmin(image, initial=np.inf)
    high = np.nanmax(image, initial=-np.inf)
    if low < -0.01 or high > 1.01:
        image = (image - low) / ((high - low) or 1)
    return np.nan_to_num(image).clip(0, 1)


def _show(axes: Axes, example: ArrayLike) -> None:
    """A picture, a signal's traces, or a volume's middle slice."""
    example = np.asarray(example)
    if example.ndim == 2:
        axes.plot(example[:, :_MAX_TRACES], lw=0.6)
        return
    image = _as_picture(example[len(example) // 2] if example.ndim == 4 else example)
    axes.imshow(image if image.shape[-1] == 3 else image[..., 0], cmap="gray", vmin=0, vmax=1)


def _behind(axes: Axes, colours: np.ndarray, steps: int, **options: Any) -> None:
    """Shade the stretches of a signal that has been drawn."""
    limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
    axes.imshow(
        colours[None],
        extent=(0, steps, *limits["ylim"]),
        aspect="auto",
        interpolation="nearest",
        **options,
    )
    axes.set(**limits)


def _tints(targets: Masks) -> np.ndarray:
    """Each class's colour, and then that of ignored pixels."""
    order = np.arange(len(targets.names)) - (targets.background == 0)
    return np.vstack([_COLOURS[order % len(_COLOURS)], np.zeros(3)]).astype(np.float32)


def overlay(image: np.ndarray, class_ids: np.ndarray, targets: Masks) -> np.ndarray:
    """An image in colour, with each class but the background tinted and ignored pixels darkened."""
    image = _as_picture(image)
    is_plain = class_ids[..., None] == targets.background
    return np.where(is_plain, image, (image + _tints(targets)[class_ids]) / 2)


def plot_curves(runs: Mapping[str, Sequence[Mapping[str, Any]]], metric: str) -> Image.Image:
    """The loss and the task's figure against the step, for each named run."""
    figure = Figure((9, 3.6), layout="constrained")
    names = shortened(list(runs), 40)
    for axes, key in zip(figure.subplots(1, 2), ("loss", metric), strict=True):
        for k, rows in enumerate(runs.values()):
            for prefix, style in (("", ".-" if len(rows) < 20 else "-"), ("validation_", "o-")):
                points = [(row["step"], row[prefix + key]) for row in rows if prefix + key in row]
                how: dict[str, Any] = {"label": prefix[:-1] or "training"}
                if len(runs) > 1:
                    how = {
                        "color": f"C{k}",
                        "alpha": 1 if prefix else 0.35,
                        "label": f" {names[k]}" if prefix else None,
                    }
                axes.plot(*np.reshape(points, (-1, 2)).T, style, ms=4, **how)
        faint = " (validation; faint: training)" if len(runs) > 1 else ""
        axes.set(xlabel="step", title=key.title() + faint)
        axes.grid(alpha=0.3)
    for text in axes.legend(loc="lower right", fontsize=8).get_texts():
        text.set(**text_style(names))
    return drawn(figure)


def plot_examples(split: Split, truth: np.ndarray, all_names: Sequence[str]) -> Image.Image:
    """A row of images for each class, as the network gets them. `truth` is `[n, classes]`."""
    names = all_names[:_MAX_ROWS]
    part = f"the first {len(names)} classes" if len(names) < len(all_names) else "class"
    figure, panels = panels_for(len(names), 8, f"Training examples by {part}", 0.8)
    for k, (row, name) in enumerate(zip(panels, shortened(names, 28), strict=True)):
        members = np.flatnonzero(truth[:, k])
        members = members[:: max(1, len(members) // len(row))][: len(row)]
        row[0].set_ylabel(
            name, rotation=0, ha="right", va="center", fontsize=8, **text_style(names)
        )
        for axes, image in zip(row, split.images(members) if len(members) else (), strict=False):
            _show(axes, image)
        for axes in row[max(1, len(members)) :]:
            axes.set_visible(False)
    return drawn(figure)


def plot_masks(images: np.ndarray, masks: Mapping[str, np.ndarray], targets: Masks) -> Image.Image:
    """Images above their overlays with each named set of masks, and a legend."""
    figure, panels = panels_for(1 + len(masks), len(images), "Examples and their masks", 1.3)
    for row, name in zip(panels, ("example", *masks), strict=True):
        row[0].set_ylabel(name)
    for column, image, *each in zip(panels.T, images, *masks.values(), strict=True):
        if image.ndim == 4:  # The slice with the most to show.
            is_blank = (each[0] == targets.background) | (each[0] == len(targets.names))
            middle = is_blank.sum((1, 2)).argmin()
            image, each = image[middle], [ids[middle] for ids in each]
        _show(column[0], image)
        for axes, ids in zip(column[1:], each, strict=True):
            _show(axes, image if image.ndim == 2 else overlay(image, ids, targets))
            if image.ndim == 2:
                _behind(axes, overlay(np.ones((len(ids), 3)), ids, targets), len(ids))
    keys = [
        Patch(facecolor=tuple(x), edgecolor="grey", label=name)
        for x, name in zip(_tints(targets), (*targets.names, "ignored"), strict=True)
    ]
    if targets.background is not None:
        keys[targets.background].set(
            facecolor="none", label=f"{targets.names[targets.background]} (background)"
        )
    keys = keys[:-1][:_MAX_ROWS] + (keys[-1:] if targets.ignored is not None else [])
    figure.legend(handles=keys, loc="outside lower center", ncols=min(len(keys), 12), fontsize=8)
    return drawn(figure)


def plot_captioned(
    examples: np.ndarray | Array, captions: Sequence[str], title: str
) -> Image.Image:
    """Examples in a row, each under its caption."""
    figure, panels = panels_for(1, len(examples), title, 1.5)
    for axes, example, caption in zip(panels[0], examples, captions, strict=True):
        _show(axes, example)
        axes.set_title(
            "\n".join(shortened(caption.split("\n"), 28)), fontsize=8, **text_style(captions)
        )
    return drawn(figure)


def plot_turns(
    images: np.ndarray, true: Sequence[float], found: np.ndarray, activations: np.ndarray, name: str
) -> Image.Image:
    """Turned images, each with an arrow for the angle that a pose gives."""
    figure, panels = panels_for(1, len(images), "", 1.25)
    figure.suptitle(
        f"The capsule of the class {shortened([name], 40)[0]} as the image turns",
        fontsize=10,
        **text_style([name]),
    )
    for axes, image, turn, angle, activation in zip(
        panels[0], images, true, found, activations, strict=True
    ):
        _show(axes, image)
        tip = 0.5 - 0.47 * np.sin(np.radians(angle)), 0.5 + 0.47 * np.cos(np.radians(angle))
        arrow = {"arrowstyle": "-|>", "color": "tab:orange", "lw": 2, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", tip, (0.5, 0.5), "axes fraction", arrowprops=arrow)
        axes.set_title(f"turned {turn}°", fontsize=9)
        axes.set_xlabel(f"pose {angle:.0f}°\nactivation {activation:.2f}", fontsize=9)
    return drawn(figure)


def plot_against_truth(truth: np.ndarray, answers: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Each target's predicted values against its true ones."""
    names = shortened(names[:_MAX_CLASSES_SHOWN], 40)
    figure = Figure((4.2 * len(names), 4.2), layout="constrained")
    for k, axes in enumerate(figure.subplots(1, len(names), squeeze=False)[0]):
        axes.axline((truth[0, k],) * 2, slope=1, color="grey", ls=":")
        axes.plot(truth[:, k], answers[:, k], ".", alpha=0.5)
        axes.set(xlabel="true", ylabel="predicted")
        axes.set_title(names[k], **text_style(names))
    return drawn(figure)


def plot_confusion(confusion: np.ndarray, names: Sequence[str]) -> Image.Image:
    """The counts, shaded by their share of each true class."""
    side = min(3.5 + 0.35 * len(names), 11)
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1),
        label="share of the true class",
        shrink=0.7,
    )
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(names) <= _MAX_ROWS:
        short = shortened(names, 24)
        style = text_style(names)
        axes.set_xticks(range(len(names)), short, rotation=45, ha="right", fontsize=8, **style)
        axes.set_yticks(range(len(names)), short, fontsize=8, **style)
        for (row, column), count in np.ndenumerate(confusion):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=8)
    return drawn(figure)


def plot_roc(
    truth: np.ndarray, scores: np.ndarray, areas: np.ndarray, names: Sequence[str]
) -> Image.Image:
    """Each class's ROC curve against the rest; of many classes, those with the smallest areas."""
    from sklearn.metrics import roc_curve

    figure = Figure((5.5, 5), layout="constrained")
    axes = figure.subplots()
    shown = np.argsort(areas)[: min(_MAX_CLASSES_SHOWN, np.isfinite(areas).sum())]
    short = shortened(names, 28)
    for k in sorted(shown):
        axes.plot(*roc_curve(truth[:, k], scores[:, k])[:2], label=f"{areas[k]:.3f}  {short[k]}")
    axes.plot([0, 1], [0, 1], ":", color="grey", label="0.500  chance")
    title = "ROC curves" + (
        f" of the {len(shown)} hardest classes" if len(names) > _MAX_CLASSES_SHOWN else ""
    )
    axes.set(xlabel="false positive rate", ylabel="true positive rate", title=title)
    for text in axes.legend(loc="lower right", fontsize=8, title="area").get_texts():
        text.set(**text_style(names))
    return drawn(figure)


def plot_reconstructions(
    images: np.ndarray | Array,
    drawings: np.ndarray | Array,
    class_ids: np.ndarray,
    names: Sequence[str],
) -> Image.Image:
    """Images `[n, ...]` above what the decoder draws for their predicted classes `[n, k, ...]`."""
    title = "Images, and below them the reconstruction from each predicted class"
    label = _titles(names)
    figure, panels = panels_for(1 + drawings.shape[1], len(images), title, 1.0)
    for column, image, parts, ids in zip(panels.T, images, drawings, class_ids, strict=True):
        _show(column[0], image)
        for axes, part, k in zip(column[1:], parts, ids, strict=True):
            _show(axes, part)
            label(axes, k)
    return drawn(figure)


def plot_sweeps(sweeps: np.ndarray, nudges: np.ndarray, name: str) -> Image.Image:
    """Reconstructions `[entries, nudges, ...]` with one pose entry changed at a time."""
    entries, count, height, width, channels = sweeps.shape
    figure, panels = panels_for(1, 1, "One pose entry changed at a time", 7.0)
    axes = panels[0, 0]
    axes.set_title(shortened([name], 60)[0], fontsize=9, **text_style([name]))
    _show(axes, sweeps.swapaxes(1, 2).reshape(entries * height, -1, channels))
    axes.set_xticks((np.arange(count) + 0.5) * width, [f"{x:+.2f}" for x in nudges], fontsize=7)
    axes.set_yticks((np.arange(entries) + 0.5) * height, map(str, range(entries)), fontsize=7)
    axes.set(xlabel="change, in units of the pose's length if that exceeds 1", ylabel="pose entry")
    return drawn(figure)


def plot_routing(
    images: np.ndarray | Array,
    maps: np.ndarray,
    extent: Sequence[float],
    ranked: np.ndarray,
    truths: Sequence[Sequence[int] | np.ndarray] | None,
    names: Sequence[str],
) -> Image.Image:
    """Each image under the activation `[n, classes, rows, columns]` that its regions send up."""
    shown = np.sort(ranked[:, :_MAX_CLASSES_SHOWN])
    label = _titles(names)
    short = shortened(names, 18)
    title = "The activation that each region routes to each class"
    figure, panels = panels_for(len(images), shown.shape[1], title, 0.9)
    figure.set_figwidth(figure.get_figwidth() + 2)
    for n, (row, image, sent) in enumerate(zip(panels, images, maps, strict=True)):
        excess = sent - sent.mean(0)
        limit = max(np.abs(excess).max(), 1e-4 * sent.max(), 1e-12)
        for axes, k in zip(row, shown[n], strict=True):
            label(axes, k, fontweight="bold" if k == ranked[n, 0] else "normal")
            if image.ndim == 2:
                _show(axes, image)
                _behind(axes, excess[k] / limit, len(image), cmap="bwr", vmin=-1, vmax=1, alpha=0.6)
                continue
            _show(axes, 1 - 0.6 * _as_picture(np.asarray(image)).mean(-1, keepdims=True))
            limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
            axes.imshow(excess[k] / limit, extent=extent, cmap="bwr", vmin=-1, vmax=1, alpha=0.6)
            axes.set(**limits)
        text = f"predicted: {short[ranked[n, 0]]}"
        if truths is not None:
            text = f"true: {', '.join(short[k] for k in truths[n])}\n{text}"
        row[0].set_ylabel(
            text, rotation=0, ha="right", va="center", fontsize=8, **text_style(names)
        )
    bar = figure.colorbar(
        ScalarMappable(Normalize(-1, 1), "bwr"),
        ax=panels,
        alpha=0.6,
        ticks=[-1, 0, 1],
        aspect=12 + 4 * len(images),
    )
    bar.set_label("against the classes' mean\n(each row's largest is 1)", fontsize=8)
    return drawn(figure)
