"""The raw columns that a source keeps for queries."""

import numpy as np
import pandas as pd
import pytest

from fedpriv import InputError
from fedpriv.data.tables.source import TableSource
from fedpriv.randomness import Randomness

ROWS = pd.DataFrame(
    {
        "age": [30, None, 50, 60],
        "day": ["1970-01-02", "1970-01-03", "", "1970-01-05"],
        "drug": ["Statin", "statin", "?", "STATIN."],
        "sex": ["f", "M", "m", "F"],
        "y": [0, 1, 0, 1],
    }
)


def loaded(columns):
    declared = {"age": {"type": "ignore"}, "sex": {"categories": ["F", "M"]}}
    source = TableSource(
        frame=ROWS, test_frame=ROWS.drop(columns="age"), label="y", columns=declared
    )
    return source.keeping(columns).load(Randomness(0, False))


def test_any_column_is_kept_in_a_spelling_that_no_other_row_decides():
    kept = loaded({"age": "number", "day": "number", "drug": "category", "sex": "category"}).columns

    np.testing.assert_equal(kept["age"], [30, np.nan, 50, 60, *[np.nan] * 4])
    np.testing.assert_equal(kept["day"][:4], [1, 2, np.nan, 4])
    assert kept["drug"].tolist() == ["statin", "statin", "", "statin"] * 2
    assert kept["sex"].tolist() == ["F", "M", "M", "F"] * 2


def test_an_unknown_column_is_named():
    with pytest.raises(InputError, match=r'no column "drugs".*Did you mean "drug"'):
        loaded({"drugs": "category"})
