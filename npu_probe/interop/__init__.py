"""Other tools' dumps, in and out."""
