"""Test the MADEX adapters for text, DNA and images on models with known interactions."""

import numpy as np
import pytest

from featurelab import (
    FeaturelabError,
    count_word_interactions,
    madex_dna,
    madex_image,
    madex_text,
    pictures,
    superpixels,
)
from featurelab.explain.ranking import rank_interactions


def predict_sentiment(sentences):
    return [
        ("good" in sentence) * (-1 if "not" in sentence.lower() else 1) + 0.3 * ("fun" in sentence)
        for sentence in sentences
    ]


@pytest.fixture(scope="module")
def sentence_rankings():
    sentences = ["It's not a good $5 film$, really!", "Not good", "good fun", "not fun at all"]
    return [madex_text(predict_sentiment, sentence) for sentence in sentences]


def test_madex_text_detects_negation_as_interaction(sentence_rankings):
    negation_ranking, additive_ranking = sentence_rankings[1:3]
    assert negation_ranking.format_fields(negation_ranking[0].fields) == "Not × good"
    assert additive_ranking == []
    assert additive_ranking.main_effects == pytest.approx({0: 1, 1: 0.3})


def test_count_word_interactions_aggregates_over_sentences(sentence_rankings):
    interaction_counts = count_word_interactions(sentence_rankings)
    entry = {tuple(entry["fields"]): entry for entry in interaction_counts}["good", "not"]
    assert (entry["count"], entry["sentences"]) == (2, 2)


def test_highlight_renders_text_ranking_as_png(sentence_rankings):
    assert pictures.highlight(sentence_rankings[0])._repr_png_().startswith(b"\x89PNG")


def test_madex_text_removes_or_replaces_masked_words():
    model_inputs = set()
    for replacement in ("", "_"):
        madex_text(
            lambda batch: model_inputs.update(batch) or [0] * len(batch),
            "so, isn't",
            off=replacement,
        )
    assert model_inputs == {"so, isn't", "so,", ", isn't", ",", "so, _", "_, isn't", "_, _"}


@pytest.mark.parametrize("replacement", [None, "N"])
def test_madex_dna_detects_motif_as_one_interaction(replacement):
    ranking = madex_dna(
        lambda batch: ["CACGTG" in sequence for sequence in batch],
        "ttagcacgtgatcaat",
        off=replacement,
    )
    assert (4, 5, 6, 7, 8, 9) in [interaction.fields for interaction in ranking[:3]]
    assert ranking.labels[4] == "C4"
    bars = pictures.highlight(ranking, 1).axes[0].patches
    assert [bar.get_x() for bar in bars if bar.get_y() > 0] == list(ranking[0].fields)


def test_madex_image_detects_interacting_superpixels():
    image = np.zeros((40, 40, 3), np.uint8)
    image[:13, :13, 0] = image[-13:, -13:, 1] = 255
    segments = superpixels(image, 9)

    def predict_scores(images):
        assert images.dtype == np.uint8
        return images[:, 5, 5, 0] / 255 * images[:, -5, -5, 1]

    ranking = madex_image(predict_scores, image, segments, off=0)
    assert ranking[0].fields == (segments[5, 5], segments[-5, -5])
    assert len(pictures.on_image(ranking, image, segments, count=1).axes) == 3


def test_madex_text_rejects_single_word():
    with pytest.raises(FeaturelabError, match="at least 2 fields"):
        madex_text(predict_sentiment, "good!")


def test_madex_dna_rejects_invalid_nucleotide():
    with pytest.raises(FeaturelabError, match="'U' at index 2"):
        madex_dna(predict_sentiment, "ACU")


def test_madex_image_rejects_channels_first_layout():
    with pytest.raises(FeaturelabError, match="channels last"):
        madex_image(predict_sentiment, np.zeros((3, 8, 8)), np.zeros((8, 8)))


def test_ranking_renders_as_text_and_html_table():
    ranking = rank_interactions({(0, 1): 2.5, (1, 2): 0.125}).rename_fields(
        ["<b>", "price", "site"]
    )
    assert str(ranking).splitlines() == [
        "interaction    strength",
        "<b> × price         2.5",
        "price × site      0.125",
        "2 of 2 shown",
    ]
    assert "<td>&lt;b&gt; × price</td>" in ranking._repr_html_()
