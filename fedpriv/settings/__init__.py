"""Typed settings: their base class, their error messages and the plugins that carry them."""
