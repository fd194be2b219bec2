import os
from pathlib import Path

# Tests share compiled kernels with each other and with later runs, but nothing with the user's own launches.
os.environ.setdefault("OFFLOAD_CACHE", str(Path(__file__).parent.parent / ".test_cache"))
