"""One module for each kind of job. Its `run(job, out)` writes files into `out` and returns facts."""
