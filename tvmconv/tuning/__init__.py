"""The autotuner, and the logs that it writes for builds to read."""
