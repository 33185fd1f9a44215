"""Run jobs, persist their results as shards and reduce over blocks, on threads or on Dask. Independent of trees."""
