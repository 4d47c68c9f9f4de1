"""Protocols that add values up without showing them. They know nothing of Flower or of models."""
