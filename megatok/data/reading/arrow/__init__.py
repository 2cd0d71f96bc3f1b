"""What is read through pyarrow, which takes long to import."""
