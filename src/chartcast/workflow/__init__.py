"""Training, validation and comparison of models, and every table of results that is computed from them."""
