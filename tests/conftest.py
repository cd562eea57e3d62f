import os

# Test processes share few cores, and threads that spin while they wait would starve one another.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
