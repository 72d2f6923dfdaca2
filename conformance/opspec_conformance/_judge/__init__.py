"""Running a kernel on one call, and comparing what it did with what is expected."""
