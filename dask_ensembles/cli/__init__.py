"""The command line.

The modules that `main` imports must not import numpy, pandas, dask.dataframe or scikit-learn at the top level.
"""
