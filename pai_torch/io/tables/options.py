"""Options that resolve what a table file leaves ambiguous."""

from dataclasses import dataclass

from pai_torch.core.errors import InputError


@dataclass(frozen=True)
class TableOptions:
    """How to read a table. An option that is None is inferred from the file.

    Attributes:
        sheet: The name or 1-based number of the Excel sheet.
        encoding: The encoding of a text file.
        header_row: The 1-based number of the row with the column names.
        decimal: The decimal mark, "." or ",".
        date_order: The field order of dates such as 01/02/2024, "dmy" or "mdy".
    """

    sheet: str | int | None = None
    encoding: str = "utf-8-sig"
    header_row: int | None = None
    decimal: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"--encoding must be a text encoding such as cp1252, got {self.encoding!r}.") from None
        if self.header_row is not None and self.header_row < 1:
            raise InputError(f"--header-row must be at least 1, got {self.header_row}.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', got {self.decimal!r}.")
        if self.date_order not in (None, "dmy", "mdy"):
            raise InputError(f"--date-order must be dmy or mdy, got {self.date_order!r}.")


DEFAULT_OPTIONS = TableOptions()
