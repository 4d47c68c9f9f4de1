"""Takes a client out of a finished run."""
