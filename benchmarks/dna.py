"""Test whether MADEX detects a planted motif as an interaction of a 1D CNN on generated DNA."""

import argparse

import numpy as np
import torch
from torch import Tensor, nn

from featurelab import madex_dna

MOTIF, SEQUENCE_LENGTH = "CACGTG", 36
TOP_K = 3


def generate_sequences(sequence_count: int, rng: np.random.Generator) -> list[str]:
    """Return `sequence_count` random sequences; the first half have `MOTIF` at a random offset."""
    sequences = [
        "".join(row) for row in rng.choice(list("ACGT"), (sequence_count, SEQUENCE_LENGTH))
    ]
    for sequence_index, motif_offset in enumerate(
        rng.integers(SEQUENCE_LENGTH - len(MOTIF) + 1, size=sequence_count // 2)
    ):
        sequences[sequence_index] = (
            sequences[sequence_index][:motif_offset]
            + MOTIF
            + sequences[sequence_index][motif_offset + len(MOTIF) :]
        )
    return sequences


def encode_one_hot(sequences: list[str]) -> Tensor:
    base_codes = np.frombuffer("".join(sequences).encode(), np.uint8).reshape(len(sequences), 1, -1)
    return torch.tensor(base_codes == np.frombuffer(b"ACGT", np.uint8)[:, None]).float()


def train_cnn(sequences: list[str]) -> nn.Module:
    """Return a CNN trained to predict which of `sequences` contain `MOTIF`, with 5% label noise."""
    encoded_sequences, has_motif = (
        encode_one_hot(sequences),
        torch.tensor([MOTIF in sequence for sequence in sequences]),
    )
    y = (has_motif ^ (torch.rand(len(encoded_sequences)) < 0.05)).float()
    layers = [nn.Conv1d(4, 16, 8, padding=2), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten()]
    cnn = nn.Sequential(*layers, nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))
    optimizer = torch.optim.AdamW(cnn.parameters(), 3e-3, weight_decay=0.1)
    for batch_indices in torch.randint(len(encoded_sequences), (3000, 128)):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(
            cnn(encoded_sequences[batch_indices]), y[batch_indices]
        ).backward()
        optimizer.step()
    return cnn.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=400, help="size of the test set")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    cnn, test_sequences = (
        train_cnn(generate_sequences(20_000, rng)),
        generate_sequences(args.sequences, rng),
    )
    is_correct = (cnn(encode_one_hot(test_sequences)) > 0).numpy() == [
        MOTIF in sequence for sequence in test_sequences
    ]
    print(f"CNN test accuracy: {is_correct.mean():.1%}")
    top_1_hits, top_k_hits = [], []
    for sequence in (sequence for sequence in test_sequences if MOTIF in sequence):
        ranking = madex_dna(lambda batch: cnn(encode_one_hot(batch)), sequence)
        motif_offsets = [
            offset for offset in range(SEQUENCE_LENGTH) if sequence.startswith(MOTIF, offset)
        ]
        motif_indices = [
            tuple(range(start_index, start_index + len(MOTIF))) for start_index in motif_offsets
        ]
        top_1_hits.append(ranking[0].fields in motif_indices)
        top_k_hits.append(
            any(interaction.fields in motif_indices for interaction in ranking[:TOP_K])
        )
    print(
        f"Of {len(top_1_hits)} sequences with {MOTIF}, exactly its six positions rank first in "
        f"{np.mean(top_1_hits):.1%}, and in the top {TOP_K} in {np.mean(top_k_hits):.1%}."
    )


if __name__ == "__main__":
    main()
