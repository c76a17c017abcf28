import os

# Idle OpenMP threads would otherwise spin, and take the cores of the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
