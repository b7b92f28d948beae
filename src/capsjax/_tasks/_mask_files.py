"""Predicted masks in the values and the format of their examples, and their overlays."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from capsjax import _pictures as pictures
from capsjax._outputs import distinct_names
from capsjax._tasks._overlaps import MaskPrediction
from capsjax._tasks._task import Destination
from capsjax._tasks._tiles import Pixels
from capsjax.data._inputs import Inputs
from capsjax.data._masks import Masks
from capsjax.data._preprocessing import nearest
from capsjax.data._readers import stem_of
from capsjax.data._readers._nifti import in_stored_order, nifti_bytes
from capsjax.data._readers._tiff import stack_bytes

_OVERLAY_ROWS = 256  # Tinted at a time.


class MaskWriter:
    """Writes the masks of one `predict`. It checks every file's place before it writes any."""

    def __init__(
        self, inputs: Inputs, targets: Masks, out: Destination | None, scores: bool
    ) -> None:
        self._inputs = inputs
        self._loader = inputs.loader
        self._targets = targets
        self._out = out
        self._files: list[list[Path]] = [[] for _ in inputs.paths]
        if out is not None:
            stems = [str(k) if x is None else stem_of(x) for k, x in enumerate(inputs.paths)]
            for index, name in enumerate(distinct_names(stems)):
                files = self._files[index]
                files.append(out.folder / f"{name}_mask{self._ending(index)}")
                files.append(out.folder / f"{name}_overlay.png")
                if scores:
                    files.append(out.folder / f"{name}_probabilities.npy")
                out.outputs.claim(*files)

    def _ending(self, index: int) -> str:
        if self._loader.examples[index].headers[0].affine is not None:
            return ".nii.gz"
        return (".csv", ".png", ".tif")[len(self._loader.recipe.size) - 1]

    def prediction(self, index: int, found: Pixels) -> MaskPrediction:
        """Turn an example's class ids into its mask, and write that if there is a folder."""
        path, files = self._inputs.paths[index], self._files[index]
        ids, probabilities = found
        ending = self._ending(index)
        targets = self._targets
        mask = np.asarray(targets.picture(ids)) if ending == ".png" else targets.array(ids)
        if path is not None and ending == ".nii.gz":
            mask = in_stored_order(mask, path)
            if probabilities is not None:
                probabilities = in_stored_order(probabilities, path)
        if self._out is not None:
            outputs = self._out.outputs
            if ending == ".png":
                outputs.picture(files[0], targets.picture(ids))
            elif ending == ".csv":
                outputs.table(files[0], [("step", "predicted class"), *enumerate(mask)])
            elif path is not None and ending == ".nii.gz":
                outputs.write(files[0], nifti_bytes(mask, path))
            else:
                outputs.write(files[0], stack_bytes(mask))
            outputs.picture(files[1], self._overlay(index, ids))
            if probabilities is not None:
                np.save(content := io.BytesIO(), probabilities)
                outputs.write(files[2], content.getvalue())
        return MaskPrediction(path=path, mask=mask, probabilities=probabilities, files=files)

    def _overlay(self, index: int, ids: np.ndarray) -> Image.Image:
        if self._loader.recipe.is_array:
            example = self._loader.whole(index).values
            masks = {"predicted": nearest(ids, self._loader.grid(index))[None]}
            return pictures.plot_masks(example, masks, self._targets)
        picture = np.empty((*ids.shape, 3), np.uint8)
        for top in range(0, len(ids), _OVERLAY_ROWS):
            part = ids[top : top + _OVERLAY_ROWS]
            image = self._loader.window(index, (top, 0), part.shape)
            picture[top : top + _OVERLAY_ROWS] = 255 * pictures.overlay(image, part, self._targets)
        return Image.fromarray(picture)
