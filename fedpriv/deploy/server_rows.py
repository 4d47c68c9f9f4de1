"""The server's test rows. They are public, or were given for this: never a site's own."""

from pathlib import Path

from fedpriv.data.dataset import Dataset
from fedpriv.data.population import Population
from fedpriv.data.repeats import repeated_tests, row_digests
from fedpriv.errors import InputError


def servers_tests(population: Population, file: Path | None, *, sees_rows: bool) -> Dataset:
    """Returns a set whose test rows the server gets, or raises InputError if sites train on them.

    `file` is for a source without `test_path`. With `sees_rows`, the population has all the sites'.
    """
    source, data = population.source, population.data
    given = file or getattr(source, "test_path", None)
    if not sees_rows:
        if isinstance(given, list):
            raise InputError("data.test_path is a list. With --own-data, give one file or folder.")
        return source.read_part(Path(given) if given else None, test=True)
    if not (given or source.is_public):
        return data.rearranged(data.train_rows[:0], train_count=0)
    tests, repeated = data, data.repeated_tests
    if file:
        tests = source.read_part(file, test=True)
        repeated = repeated_tests(row_digests(data)[data.train_rows], row_digests(tests))
    if repeated:
        raise InputError(
            f"{repeated:,} of the test rows in {given} are the sites' training rows too, and the "
            "server would get them in the clear. Give other test rows, or none."
        )
    return tests
