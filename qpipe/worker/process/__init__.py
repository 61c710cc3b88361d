"""The worker as a process: its server, its failures, and the user's code that runs in it."""
