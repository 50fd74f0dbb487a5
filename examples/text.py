"""Which part of SciPy does a docstring describe? Sparse word counts, cosine distance."""

import importlib
import inspect
import re

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.naive_bayes import ComplementNB
from sklearn.pipeline import make_pipeline

import nearkin as nk

# Real text that is already installed. Examples and cross-references would leak the label.
documents = {}
for topic in ("linalg", "ndimage", "optimize", "signal", "special", "stats"):
    module = importlib.import_module(f"scipy.{topic}")
    for name in sorted(module.__all__):
        member = getattr(module, name)
        if inspect.isfunction(member) and member.__doc__:
            sections = re.split(
                r"\n\s*(?:Parameters|Returns|See Also|Notes|Examples)\n", member.__doc__
            )
            documents.setdefault(sections[0], (f"{topic}.{name}", topic))
texts = list(documents)
names, topics = map(np.array, zip(*documents.values(), strict=True))
print(f"{len(texts)} descriptions of functions in {len(set(topics))} modules; accuracy in 5 folds")

count_vectorizer = CountVectorizer()
tf_idf = TfidfVectorizer(stop_words="english", sublinear_tf=True)
cosine_model = nk.KNeighborsClassifier(5, metric="cosine", weights="distance")
models = {
    "word counts, Euclidean": make_pipeline(
        count_vectorizer, nk.KNeighborsClassifier(5, weights="distance")
    ),
    "word counts, cosine": make_pipeline(count_vectorizer, cosine_model),
    "TF-IDF, cosine": make_pipeline(tf_idf, cosine_model),
    "TF-IDF, naive Bayes": make_pipeline(tf_idf, ComplementNB()),
}
folds = StratifiedKFold(5, shuffle=True, random_state=0)
accuracy = {}
for name, model in models.items():
    accuracy[name] = cross_val_score(model, texts, topics, cv=folds).mean()
    print(f"  {name:23} {accuracy[name]:.3f}")

question = "Design a low-pass filter with a given cutoff frequency"
trace = nk.trace(models["TF-IDF, cosine"].fit(texts, topics), question, names=names)
print(f"\n{question}\n\n{trace.text(max_lines=8)}")
