"""Predicted masks in the values and the format of their examples, and their overlays."""

from pathlib import Path

import numpy as np
from PIL import Image

from capsjax import _pictures as pictures
from capsjax._outputs import distinct_names
from capsjax._tasks._overlaps import MaskPrediction
from capsjax._tasks._task import Destination
from capsjax.data._internal import (
    Inputs,
    Masks,
    as_in_nifti,
    kind_of_file,
    nifti_bytes,
    stack_bytes,
    stem_of,
)

_OVERLAY_ROWS = 256  # Tinted at a time.


class MaskWriter:
    """It claims all of its files before any is written."""

    def __init__(self, inputs: Inputs, targets: Masks, out: Destination | None) -> None:
        self._inputs = inputs
        self._images = inputs.wholes()
        self._targets = targets
        self._out = out
        self._files: list[list[Path]] = [[] for _ in inputs.paths]
        if out is not None:
            stems = [str(k) if x is None else stem_of(x) for k, x in enumerate(inputs.paths)]
            for files, path, name in zip(
                self._files, inputs.paths, distinct_names(stems), strict=True
            ):
                files += [
                    out.folder / f"{name}_{x}" for x in (f"mask{self._ending(path)}", "overlay.png")
                ]
                out.outputs.claim(*files)

    def _ending(self, path: Path | None) -> str:
        if path is not None and kind_of_file(path.name) == "volume":
            return ".nii.gz"
        return (".csv", ".png", ".tif")[len(self._inputs.preprocessing.size) - 1]

    def prediction(self, index: int, ids: np.ndarray) -> MaskPrediction:
        """Turn an example's class ids into its mask, and write that if there is a folder."""
        path, files = self._inputs.paths[index], self._files[index]
        ending = self._ending(path)
        mask = (
            np.asarray(self._targets.picture(ids)) if ending == ".png" else self._targets.array(ids)
        )
        if path is not None and ending == ".nii.gz":
            mask = as_in_nifti(mask, path)
        if self._out is not None:
            outputs = self._out.outputs
            if ending == ".png":
                outputs.picture(files[0], self._targets.picture(ids))
            elif ending == ".csv":
                outputs.table(files[0], [("step", "predicted class"), *enumerate(mask)])
            else:
                outputs.write(
                    files[0],
                    nifti_bytes(mask, path) if path and ending == ".nii.gz" else stack_bytes(mask),
                )
            outputs.picture(files[1], self._overlay(index, ids))
        return MaskPrediction(path=path, mask=mask, files=files)

    def _overlay(self, index: int, ids: np.ndarray) -> Image.Image:
        if self._inputs.preprocessing.is_array:
            example = self._images.stored(index)[0]
            return pictures.plot_masks(example[None], {"predicted": ids[None]}, self._targets)
        picture = np.empty((*ids.shape, 3), np.uint8)
        for top in range(0, len(ids), _OVERLAY_ROWS):
            part = ids[top : top + _OVERLAY_ROWS]
            image = self._images.window(index, (top, 0), part.shape)
            picture[top : top + _OVERLAY_ROWS] = 255 * pictures.overlay(image, part, self._targets)
        return Image.fromarray(picture)
