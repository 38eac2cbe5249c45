"""`Rows` on the workers of Dask distributed. No other package imports Dask.

The job's own process has `exchange`, `connection`, `sources`, `chunks` and `rows`; each worker has `host`,
`stored_shard` and `agent`; both have `limits` and `tree`.
"""
