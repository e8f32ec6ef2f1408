"""MADEX on the superpixels of an image."""

from collections.abc import Callable
from typing import Any

import numpy as np

from featurelab.errors import FeaturelabError
from featurelab.explain.local import Explainer
from featurelab.explain.masks import create_mask_scorer
from featurelab.explain.ranking import Ranking


def superpixels(image: Any, count: int = 25) -> np.ndarray:
    """Return a zero-based segment id per pixel of `image`, for about `count` SLIC segments."""
    try:
        from skimage.segmentation import slic
    except ImportError as error:
        raise FeaturelabError(
            "superpixels requires scikit-image; install featurelab's `images` extra"
        ) from error
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        return slic(pixels, count, 0.2, sigma=1, start_label=0, channel_axis=None)
    return slic(pixels[..., :3], count, 20, sigma=1, start_label=0)


def madex_image(
    predict: Callable[[np.ndarray], Any],
    image: Any,
    segments: np.ndarray,
    *,
    off: Any = None,
    masks: int = 2000,
    batch: int = 32,
    **options: Any,
) -> Ranking:
    """Return the ranking of interactions between segments of `image`.

    Fields are the per-pixel ids in `segments`. `predict` scores a batch of images shaped like
    `image`: (height, width) or (height, width, channels). A masked segment is filled with the
    colour `off`, by default the image's mean.
    """
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or np.shape(segments) != pixels.shape[:2]:
        raise FeaturelabError(
            "image must be 2-D, or 3-D with channels last, and segments must have its height and "
            f"width; got image shape {pixels.shape} and segments shape {np.shape(segments)}"
        )
    segment_ids, field_indices = np.unique(segments, return_inverse=True)
    field_indices = field_indices.reshape(pixels.shape[:2] + (1,) * (pixels.ndim - 2))
    fill_colour = np.asarray(pixels.mean((0, 1)) if off is None else off).astype(pixels.dtype)
    scorer = create_mask_scorer(
        predict,
        lambda _, mask_batch: np.where(mask_batch[:, field_indices], pixels, fill_colour),
        batch,
    )
    [ranking] = Explainer(masks=masks, **options)(scorer, len(segment_ids))
    return ranking.rename_fields(segment_ids.tolist())
