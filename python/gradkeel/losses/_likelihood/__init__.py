"""Likelihoods of censored and truncated data."""
