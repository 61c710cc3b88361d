"""This job's share of the machine. No result may depend on it, since it is not in the key."""

import os

cores = os.cpu_count() or 1
"""How many processes may work at once. The server sets it for each job."""
