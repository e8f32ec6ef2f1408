"""MADEX on the words of a sentence and the bases of a DNA sequence."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from featurelab.errors import FeaturelabError
from featurelab.explain.local import Explainer
from featurelab.explain.masks import create_mask_scorer
from featurelab.explain.ranking import Interaction, Ranking, count_interactions

Predict = Callable[[list[str]], Any]
WORD_PATTERN = re.compile(r"(\w+(?:['\u2019-]\w+)*)")
BASES = np.frombuffer(b"ACGT", np.uint8)


def madex_text(
    predict: Predict,
    sentence: str,
    *,
    off: str = "",
    masks: int = 2000,
    batch: int = 128,
    **options: Any,
) -> Ranking:
    """Return the ranking of interactions between the words of `sentence`.

    Fields are word indices, and `labels` maps them to the words. `predict` scores a list of
    sentences, in which masked words are removed or replaced by `off`.
    """
    tokens = WORD_PATTERN.split(sentence)  # words are at the odd indices
    words = tokens[1::2]

    def apply_masks(_: np.ndarray, masks: np.ndarray) -> list[str]:
        masked_sentences = []
        for mask in masks.tolist():
            tokens[1::2] = (
                word if is_unmasked else off for word, is_unmasked in zip(words, mask, strict=True)
            )
            masked_sentences.append(" ".join("".join(tokens).split()))
        return masked_sentences

    explainer = Explainer(masks=masks, **options)
    [ranking] = explainer(create_mask_scorer(predict, apply_masks, batch), len(words))
    ranking.labels = dict(enumerate(words))
    return ranking


def count_word_interactions(rankings: Sequence[Ranking]) -> list[dict[str, Any]]:
    """Return the global ranking of the word sets in `rankings`, as a list of dictionaries.

    Each dictionary contains the detection `count` of a set, and the number of `sentences` that
    contain its words.
    """

    def get_words(ranking: Ranking, indices: Iterable[int]) -> tuple[str, ...]:
        return tuple(sorted(ranking.labels[word_index].lower() for word_index in indices))

    global_ranking = count_interactions(
        [
            Interaction(get_words(ranking, interaction.fields), interaction.strength)
            for interaction in ranking
        ]
        for ranking in rankings
    )
    word_sets = [set(get_words(ranking, ranking.labels)) for ranking in rankings]
    return [
        entry | {"sentences": sum(word_set.issuperset(entry["fields"]) for word_set in word_sets)}
        for entry in global_ranking
    ]


def madex_dna(
    predict: Predict,
    sequence: str,
    *,
    off: str | None = None,
    max_order: int = 8,
    batch: int = 2048,
    **options: Any,
) -> Ranking:
    """Return the ranking of interactions between the bases of `sequence`.

    Fields are zero-based indices, with labels like `C12`. `predict` scores a list of upper-case
    sequences. A masked base is replaced by `off`, such as "N", or by default by a different random
    base.
    """
    sequence = sequence.upper()
    if invalid_match := re.search("[^ACGTN]", sequence):
        raise FeaturelabError(
            f"sequence has {invalid_match[0]!r} at index {invalid_match.start()}; "
            "expected A, C, G, T or N"
        )
    if off is not None and not re.fullmatch("[!-~]", off):
        raise FeaturelabError(f"off must be one ASCII character, not {off!r}")
    explainer = Explainer(max_order=max_order, **options)
    bases, rng = (
        np.frombuffer(sequence.encode(), np.uint8),
        np.random.default_rng(explainer.seed + 1),
    )

    def apply_masks(_: np.ndarray, masks: np.ndarray) -> list[str]:
        base_indices = np.searchsorted(BASES, bases) + rng.integers(1, 4, masks.shape)
        mutated_sequences = np.where(
            masks, bases, np.uint8(ord(off)) if off else BASES[base_indices % 4]
        )
        return [sequence_bytes.tobytes().decode() for sequence_bytes in mutated_sequences]

    [ranking] = explainer(create_mask_scorer(predict, apply_masks, batch), len(sequence))
    ranking.labels = {index: f"{base}{index}" for index, base in enumerate(sequence)}
    return ranking
