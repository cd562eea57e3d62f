"""The types, settings and rules that every other layer shares."""
