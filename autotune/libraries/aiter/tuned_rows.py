"""What the winners of captured calls make of the rows of aiter's files."""

from autotune.formats.format import Exporting
from autotune.libraries.aiter.rows import Row
from autotune.records import Config


def tuned_rows(exporting: Exporting) -> dict[Row, Config]:
    """For each row that is to change, the parameters to set. A dict within a row is changed in the same way."""
    return {}
