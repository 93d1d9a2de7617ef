"""The HDF5 dump: schema, writer and reader."""
