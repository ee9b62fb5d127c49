"""What is timed: the suites, their contenders and their inputs."""
