"""MADEX interaction detection for tabular rows, text, DNA sequences and images."""
