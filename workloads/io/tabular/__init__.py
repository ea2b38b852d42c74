"""Reading CSV, Parquet and JSON tables. The entry point is `reader.read_table`."""
