"""Unknown keys and aliases in StrictModel."""

import pytest
from pydantic import Field

from headcount.errors import SettingsError
from headcount.schemas.validation import StrictModel


class Options(StrictModel):
    epoch_count: int = Field(default=1, ge=1, alias="passes")


@pytest.mark.parametrize("key", ["passes", "Passes", "epoch_count", "epoch-count"])
def test_alias_and_attribute_name_are_accepted_and_the_alias_is_dumped(key):
    options = Options.validate_settings({key: 3}, "file")
    assert options.epoch_count == 3
    assert options.model_dump() == {"passes": 3}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pases": 3}, "file: unknown key 'pases'; did you mean 'passes'"),
        ({"zzz": 3}, "expected one of: passes$"),
        ({"epoch_count": 0}, "file: passes: .* not 0"),
        ({"passes": 3, "epoch_count": 4}, "'passes' is given twice"),
    ],
)
def test_errors_name_the_alias(values, message):
    with pytest.raises(SettingsError, match=message):
        Options.validate_settings(values, "file")
