"""Generates and checks Parquet shards on Ray Data. Its modules need the extra `ray`."""
