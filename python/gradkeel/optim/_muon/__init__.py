"""Muon: orthogonalized momentum for the hidden matrices of a model."""
