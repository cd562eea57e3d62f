"""Factories and utilities that several test modules share."""
