"""Models of a table with number, date, text and missing cells."""
