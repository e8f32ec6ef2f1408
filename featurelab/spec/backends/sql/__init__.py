"""The SQL backend. Values are stored in Parquet tables, and column names are quoted in the SQL."""
