"""SegCaps beside a U-Net, on the nuclei and cytoplasm of white blood cells."""

from capsjax import data, training
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK
from experiments.studies._tables import Results

_PRESETS = ("segcaps", "unet")


def _load(lab: Lab) -> data.Dataset:
    if lab.budget == "quick":
        images = lab.load_folder("cells").train.images(range(20))
        return data.load(images, masks=(2.99 * images[..., 0]).astype(int))
    folder = lab.data_folder("cells")
    return data.load(folder / "*.bmp", masks=folder / "*.png", test_share=0.2, holdout="random")


def main(lab: Lab) -> None:
    """Train each preset as it is. Both see the same images."""
    dataset = _load(lab)
    changes = QUICK if lab.budget == "quick" else {}
    for preset in lab.chosen(_PRESETS):
        run, result = lab.train("cells", dataset, preset=preset, **changes)
        lab.save("cells", preset, result | {"dice": training.evaluate(run, dataset).dice})


def render(results: Results) -> str:
    """One row per preset."""
    rows = (
        [
            f"`{name}`",
            f"{x['parameters']:,}",
            f"{x['steps'] * x['settings']['batch_size']:,}",
            *(f"{y:.3f}" for y in (*list(x["dice"].values())[1:], x["test_dice"], x["test_iou"])),
            f"{x['cpu_seconds'] / 60:.0f}",
        ]
        for name, x in results.items()
    )
    header = ["Preset", "Parameters", "Images seen", "Cytoplasm", "Nucleus", "Mean Dice"]
    return table([*header, "Mean IoU", "Core minutes"], rows)


if __name__ == "__main__":
    command("cells", main, render, __doc__)
