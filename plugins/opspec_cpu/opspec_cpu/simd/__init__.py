"""What every kernel is built from: vectors, strided storage, matrix products and threads."""
