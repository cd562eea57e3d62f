"""Model selection on the inner folds of a training set."""
