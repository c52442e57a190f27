"""The processes that compile and measure, on this machine or on a Dask cluster, and the queues that feed them."""
