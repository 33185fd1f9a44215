"""The runtime on a Dask cluster: its client, scheduler and worker parts."""
