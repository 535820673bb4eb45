"""One adapter for each training framework. None of them imports its framework before the run has."""
