"""The pictures that the commands draw."""

# ruff: noqa: F401
from capsjax._pictures._plots import (
    overlay,
    plot_against_truth,
    plot_captioned,
    plot_confusion,
    plot_curves,
    plot_examples,
    plot_masks,
    plot_reconstructions,
    plot_roc,
    plot_routing,
    plot_sweeps,
    plot_turns,
)
