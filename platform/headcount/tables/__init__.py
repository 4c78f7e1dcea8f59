"""The density table and the count table. Each is a directory of Parquet files, called parts."""
