"""Running a module, here or on Dask workers. It knows no tenant and no store."""
