"""Run MADEX on a pretrained sentiment model and a pretrained ResNet.

This benchmark requires `pip install transformers scikit-image`, and downloads both models from
Hugging Face.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from skimage import data, transform
from transformers import AutoModelForImageClassification as ImageModel
from transformers import AutoModelForSequenceClassification as TextModel
from transformers import AutoTokenizer

from featurelab import count_word_interactions, madex_image, madex_text, pictures, superpixels

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET_MODEL = "microsoft/resnet-50"
# Generated sentences: every subject with every predicate.
SUBJECTS = ("this movie is", "the acting was", "her new book is")
PREDICATES = ("not good", "not bad", "not very funny", "never boring", "too good to miss", "good")


def explain_sentences(output_directory: Path) -> None:
    tokenizer, model = (
        AutoTokenizer.from_pretrained(SENTIMENT_MODEL),
        TextModel.from_pretrained(SENTIMENT_MODEL),
    )

    def predict_sentiment(sentences: list[str]) -> torch.Tensor:
        logits = model(**tokenizer(sentences, padding=True, return_tensors="pt")).logits
        return logits[:, 1] - logits[:, 0]

    rankings = [
        madex_text(predict_sentiment, f"{subject} {predicate}")
        for subject in SUBJECTS
        for predicate in PREDICATES
    ]
    print(rankings[0])
    for word_interaction in count_word_interactions(rankings)[:10]:
        print(
            f"{word_interaction['count']} of {word_interaction['sentences']}: "
            f"{', '.join(word_interaction['fields'])}"
        )
    pictures.highlight(rankings[0]).savefig(output_directory / "words.png")


def explain_image(output_directory: Path, mask_count: int) -> None:
    """Plot ResNet's interactions on scikit-image's cat photo, by Stefan van der Walt (CC0)."""
    model = ImageModel.from_pretrained(RESNET_MODEL)
    image = transform.resize(data.chelsea()[:, 75:375], (224, 224)).astype(np.float32)

    def compute_logits(images: np.ndarray) -> torch.Tensor:
        normalized_images = (images - (0.485, 0.456, 0.406)) / (
            0.229,
            0.224,
            0.225,
        )  # ImageNet statistics
        return model(
            torch.tensor(normalized_images, dtype=torch.float32).permute(0, 3, 1, 2)
        ).logits

    predicted_class, segments = int(compute_logits(image[None]).argmax()), superpixels(image, 16)
    ranking = madex_image(
        lambda images: compute_logits(images)[:, predicted_class],
        image,
        segments,
        masks=mask_count,
        batch=8,
    )
    print(
        model.config.id2label[predicted_class],
        f"in {len(ranking.labels)} segments",
        ranking,
        sep="\n",
    )
    pictures.on_image(ranking, image, segments).savefig(output_directory / "photograph.jpg", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="plot output directory")
    parser.add_argument("--masks", type=int, default=1000, help="number of masks for the image")
    args = parser.parse_args()
    explain_sentences(args.out)
    explain_image(args.out, args.masks)


if __name__ == "__main__":
    main()
