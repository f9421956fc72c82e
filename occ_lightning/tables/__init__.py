"""Reading and writing of CSV and Parquet tables, and the interpretation of their cells."""

from occ_lightning.tables.csv_file import CsvFile
from occ_lightning.tables.formats import TABLE_SUFFIXES, TableFile, is_parquet_directory, open_table
from occ_lightning.tables.table import Table, TextColumn, factorize_texts, get_category_order

__all__ = [
    "TABLE_SUFFIXES",
    "CsvFile",
    "Table",
    "TableFile",
    "TextColumn",
    "factorize_texts",
    "get_category_order",
    "is_parquet_directory",
    "open_table",
]
