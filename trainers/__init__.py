"""What runs inside a worker, and the preparation of its inputs."""
