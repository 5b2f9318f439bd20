"""Records a running job's metrics, progress and profile."""
