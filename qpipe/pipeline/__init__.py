"""The builder: a spec becomes jobs, which run through the cache and past the checks."""
