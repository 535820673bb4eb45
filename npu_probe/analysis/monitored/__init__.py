"""`compare`, `nan` and `ranks` for monitored runs, which have figures of whole parameters and no dataflow."""
