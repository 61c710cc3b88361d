"""Each kind of job has a module here, whose `run(job, out)` writes files into `out` and returns facts."""
