"""What a worker reports: logs, metrics, dumps, and the jobs that its supervisor watches."""
