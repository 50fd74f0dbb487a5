"""Find the words that a query has in common with each of its neighbors."""

from collections.abc import Sequence

import polars as pl

from nearkin.auto.text_model import TextModel
from nearkin.tables.encoding import EncodedRows
from nearkin.tables.ngrams import hash_words, tokenize_texts

_MAX_WORD_COUNT = 8


def find_shared_words(
    models: Sequence[TextModel], query: EncodedRows, neighbors: EncodedRows
) -> list[list[str]] | None:
    """Return each neighbor's shared words, rarest first; None without text."""
    if not models:
        return None
    weights_by_neighbor: list[dict[str, float]] = [{} for _ in neighbors.unknown]
    for model, query_column, column in zip(models, query.texts, neighbors.texts, strict=True):
        words: pl.Series = tokenize_texts(query_column.texts)[0].unique(maintain_order=True)
        weights = model.term_weights.get_weights(hash_words(words))
        for shared_weights, neighbor_words in zip(
            weights_by_neighbor, map(set, tokenize_texts(column.texts).to_list()), strict=True
        ):
            pairs = zip(words, weights.tolist(), strict=True)
            shared_weights |= {word: weight for word, weight in pairs if word in neighbor_words}
    return [
        sorted(shared, key=shared.__getitem__, reverse=True)[:_MAX_WORD_COUNT]
        for shared in weights_by_neighbor
    ]
