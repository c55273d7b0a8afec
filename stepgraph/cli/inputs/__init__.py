"""Reading a batch job's rows from a file or a pipe."""
