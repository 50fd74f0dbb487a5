"""Classify handwritten digits with nearkin and with scikit-learn."""

import timeit

from sklearn import datasets, neighbors
from sklearn.model_selection import train_test_split

import nearkin

X, y = datasets.load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

print("Digits: 1,347 training images, 450 to classify. The first run ever compiles for a while.")
for library in (nearkin, neighbors):

    def compute_accuracy(library=library):
        predicted = library.KNeighborsClassifier(3).fit(X_train, y_train).predict(X_test)
        return (predicted == y_test).mean()

    score = compute_accuracy()
    seconds = min(timeit.repeat(compute_accuracy, number=1, repeat=10))
    print(
        f"  {library.__name__:18} accuracy {score:.4f}, fit and predict in {seconds * 1e3:.1f} ms"
    )

search = nearkin.KNeighborsClassifierCV().fit(X_train, y_train)
print(
    f"  Best of 120 settings: {search.best_params_}, accuracy {search.score(X_test, y_test):.4f}\n"
)
