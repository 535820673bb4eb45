"""Every private name of torch that recording and monitoring use, and every patch that they put on torch."""
