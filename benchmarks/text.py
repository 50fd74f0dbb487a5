"""Text classification and string matching.

The data is read from the directory that the environment variable NEARKIN_BENCH_TEXT names. Each
file may be gzipped, with the further suffix .gz.

- banking77-train.csv and banking77-test.csv are banking_data/{train,test}.csv from
  https://github.com/PolyAI-LDN/task-specific-datasets: Casanueva et al., "Efficient intent
  detection with dual sentence encoders" (2020), CC BY 4.0.
- products-abt.csv and products-buy.csv are record_linkage_example/AbtBuy_{Abt,Buy}.csv from
  https://github.com/dedupeio/dedupe-examples: the Abt-Buy benchmark of Köpcke, Thor and Rahm,
  "Evaluation of entity resolution approaches on real-world match problems" (2010).
"""

import os
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

import nearkin as nk
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import CORE_COUNT, time_call

ACCURACY_TARGET = 0.90
FIT_SECONDS_TARGET = 60
MATCH_RATE_TARGET = 0.88
SPEEDUP_TARGET = 2
STRING_COUNT = 100_000
K = 5


def find_data_file(name):
    directory = Path(os.environ.get("NEARKIN_BENCH_TEXT", "."))
    for path in (directory / f"{name}.csv", directory / f"{name}.csv.gz"):
        if path.exists():
            return path
    raise SystemExit(f"{directory / name}.csv does not exist.\n\n{__doc__}")


def create_trigram_vectorizer():
    return TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), dtype=np.float32)


def create_peer_classifier(classifier):
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    return make_pipeline(make_union(words, characters), classifier)


def fit_banking_model():
    return nk.TableModel.fit(find_data_file("banking77-train"), "category")


def discard_note(note):
    """The benchmarks print only their tables."""


def benchmark_accuracy():
    train, test = (pl.read_csv(find_data_file(f"banking77-{name}")) for name in ("train", "test"))
    predictions = fit_banking_model().predict(test)["prediction"]
    accuracy = (predictions == test["category"]).mean()
    rows = [
        [
            "nearkin, from the raw CSV",
            highlight_miss(f"{accuracy:.3f}", accuracy >= ACCURACY_TARGET),
        ]
    ]
    for name, classifier in {
        "cosine k-NN (k = 10)": KNeighborsClassifier(10, metric="cosine", weights="distance"),
        "`LinearSVC`": LinearSVC(random_state=0),
    }.items():
        peer = create_peer_classifier(classifier).fit(train["text"], train["category"].to_numpy())
        accuracy = peer.score(test["text"], test["category"].to_numpy())
        rows.append([f"Word and character TF-IDF, {name}", f"{accuracy:.3f}"])
    return format_table(["Banking77", "Test accuracy"], rows)


def compute_match_rate(query_path, stored_path, ignore):
    batches = nk.nearest_rows(
        query_path, stored_path, k=1, id="unique_id", ignore=ignore, notify=discard_note
    )
    pairs = pl.concat(batches)
    rate = (pairs["id"] == pairs["neighbor"]).sum() / len(pl.read_csv(query_path))
    return highlight_miss(f"{rate:.3f}", rate >= MATCH_RATE_TARGET)


def compute_peer_match_rate(query_path, stored_path):
    queries = pl.read_csv(query_path)
    stored = pl.read_csv(stored_path)
    vectorizer = create_trigram_vectorizer()
    stored_vectors = vectorizer.fit_transform(stored["title"])
    similarities = (vectorizer.transform(queries["title"]) @ stored_vectors.T).toarray()
    matched_ids = stored["unique_id"].gather(similarities.argmax(axis=1))
    return f"{(matched_ids == queries['unique_id']).mean():.3f}"


def benchmark_matching():
    paths = [find_data_file("products-abt"), find_data_file("products-buy")]
    directions = (paths, paths[::-1])
    rows = [
        [name, *(compute_match_rate(*direction, ignore) for direction in directions)]
        for name, ignore in (
            ("nearkin, all columns", []),
            ("nearkin, titles", ["description", "price"]),
        )
    ]
    peer_rates = [compute_peer_match_rate(*direction) for direction in directions]
    rows.append(["Trigram TF-IDF, titles", *peer_rates])
    return format_table(["True match first", "Abt in Buy", "Buy in Abt"], rows)


def generate_strings(string_count, seed):
    """Return strings of three words from the vocabulary of the product descriptions."""
    descriptions = pl.read_csv(find_data_file("products-abt"))["description"]
    words = descriptions.str.to_lowercase().str.extract_all("[a-z]{3,}").explode().drop_nulls()
    word_lists = np.random.default_rng(seed).choice(words.unique().sort(), (string_count, 3))
    return list(map(" ".join, word_lists))


def join_strings(queries, stored):
    return pl.concat(nk.nearest_rows({"name": queries}, {"name": stored}, k=K, notify=discard_note))


def join_strings_with_peer(queries, stored):
    from sparse_dot_topn import sp_matmul_topn

    vectorizer = create_trigram_vectorizer()
    columns = vectorizer.fit_transform(stored).T.tocsr()
    return sp_matmul_topn(
        vectorizer.transform(queries), columns, K, sort=True, n_threads=CORE_COUNT
    )


def benchmark_speed():
    queries = generate_strings(STRING_COUNT, seed=0)
    stored = generate_strings(STRING_COUNT, seed=1)
    join_strings(queries[:2000], stored[:20_000])  # loads the kernels
    seconds, _ = time_call(lambda: join_strings(queries, stored))
    peer_seconds, _ = time_call(lambda: join_strings_with_peer(queries, stored))
    fit_seconds, _ = time_call(fit_banking_model)
    rows = [
        [
            f"{STRING_COUNT:,} against {STRING_COUNT:,} strings, k = {K}",
            format_seconds(seconds),
            format_seconds(peer_seconds),
            format_speedup(peer_seconds / seconds, SPEEDUP_TARGET),
        ],
        [
            "Fit Banking77, with the held-out score",
            highlight_miss(format_seconds(fit_seconds), fit_seconds <= FIT_SECONDS_TARGET),
            "",
            "",
        ],
    ]
    return format_table(["Work", "nearkin", "sparse_dot_topn", "Speedup"], rows)
