"""The method from end to end: prepare a job, search in stages, retrain."""
