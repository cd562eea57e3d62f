"""Evidence in an export that it does not mean what a study says. Checks raise on it, and drafts resolve it."""
