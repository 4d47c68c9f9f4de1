"""Tests a claimed epsilon from below, with canaries."""
