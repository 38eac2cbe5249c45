"""`Rows` on the workers of Dask distributed. No other package imports Dask.

The job's own process has `exchange`, `link`, `supply`, `chunks` and `rows`; each worker has `host`, `holding`
and `agent`; both have `terms` and `tree`.
"""
