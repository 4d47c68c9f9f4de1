"""A run's results, put into words, tables and plots."""
