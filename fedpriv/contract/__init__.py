"""The checks that every plugin must pass, built in or not."""
