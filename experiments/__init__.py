"""The ready experiments, as TOML files."""
