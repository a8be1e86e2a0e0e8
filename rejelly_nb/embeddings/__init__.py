"""`embed`: texts as vectors, under the same caps and in the same ledger as every model call."""
